"""Keeps the fuzz targets working, without atheris."""

import random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_target_accepts_its_seeds_and_survives_damage_to_them(name, tmp_path):
    target, dice = TARGETS[name](tmp_path), random.Random(0)
    for seed in dice.sample(target.seeds, min(3, len(target.seeds))):
        assert target.run(seed)
        for at in dice.choices(range(len(seed)), k=3):
            target.run(seed[:at])
            target.run(seed[:at] + dice.randbytes(1) + seed[at + 1 :])

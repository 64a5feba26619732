import os
import random
from collections import Counter

import pytest

from device_plugin.placement.devices import Layout
from tests.placement import hosts, oracle

HOSTS = int(os.environ.get("PLACEMENT_HOSTS", "300"))


def random_request(rng, offers):
    resource = rng.choice(sorted({offer.resource for offer in offers}))
    ids = hosts.ids(offers, resource)
    share = rng.choice([0.5, 0.8, 1])
    available = [id_ for id_ in rng.sample(ids, len(ids)) if rng.random() < share]
    must = rng.sample(ids, min(len(ids), rng.choice([0, 0, 0, 1, 2, 3])))
    others = sorted(offer.device.key for offer in offers if offer.resource != resource)
    options = {
        "got": rng.sample(others, rng.choice([0, rng.randint(0, len(others))])),
        "taken": frozenset(key for key in others if rng.random() < 0.3),
        "strategy": rng.choice(["pack", "spread"]),
    }
    return (resource, rng.randint(0, len({*available, *must})), available, must), options


@pytest.mark.parametrize("batch", range(4))
def test_choice_is_the_best_of_all_subsets(batch):
    for seed in range(batch, HOSTS, 4):
        rng = random.Random(seed)
        offers = hosts.random_host(rng)
        key_of = {id_: offer.device.key for offer in offers for id_ in offer.ids}
        layout = Layout(offers)
        for _ in range(8):  # On one layout, so that what it remembers is tested too.
            request, options = random_request(rng, offers)
            _, size, available, must = request
            chosen = layout.choose(*request, **options)
            assert len(chosen) == len(set(chosen)) == max(size, len(must)), seed
            assert set(must) <= set(chosen) <= {*available, *must}, seed
            assert Counter(map(key_of.get, chosen)) == oracle.choose(offers, *request, **options), seed

"""The docs' configs, code and links are true. Their pods run in the end-to-end tests."""

import re
import types
from pathlib import Path

import pytest
import yaml

from device_plugin.config import reader
from device_plugin.config.schema import Config
from device_plugin.vendors import FAMILIES
from tests.rig import Rig, card

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONFIG_KEYS = set(Config.__struct_encode_fields__)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def configs():
    for page in PAGES:
        for number, text in enumerate(blocks(page, "yaml")):
            first = next(yaml.safe_load_all(text))
            if isinstance(first, dict) and CONFIG_KEYS & first.keys():
                yield pytest.param(text, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("text", list(configs()))
def test_each_config_starts_an_agent(text):
    with Rig("mixed") as rig:
        rig.config_file.write_text(text)
        config = reader.parse(text.encode(), FAMILIES)
        if config.topology_file:
            path = rig.paths.host_root / config.topology_file.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text('<system><cpu numaid="0"><pci busid="0000:18:00.0"/></cpu></system>')
        snapshot = rig.start_node().snapshot()
    assert snapshot.config == config
    assert snapshot.inventory.offers


def test_the_defaults_that_are_shown_are_the_defaults():
    assert reader.parse(blocks(ROOT / "docs/configuration.md", "yaml")[0].encode(), FAMILIES) == Config()


def test_the_example_family_is_a_whole_family(monkeypatch):
    acme = types.ModuleType("acme")
    exec(blocks(ROOT / "docs/contributing.md", "python")[0], acme.__dict__)
    monkeypatch.setitem(FAMILIES, "acme", acme)
    with Rig("empty") as rig:
        folder = rig.sysfs.function(card("18"), "ac3e:0001", 0x120000)
        rig.sysfs.write(folder, state="ready")
        rig.sysfs.class_device(folder, "acme", "acme5")
        answer = rig.start_agent().admit("pod", {"acme.example/gpu": 1})["acme.example/gpu"].answer
    assert (answer.envs["ACME_DEVICES"], answer.devices[0].host_path) == (card("18"), "/dev/acme5")


def test_no_pod_or_claim_is_shown_but_by_a_link_to_an_example_that_the_cluster_tests_run():
    assert [page.name for page in PAGES for text in blocks(page, "yaml") if "apiVersion" in text] == []
    tests = "".join(file.read_text() for file in (ROOT / "tests/e2e").glob("test_*.py"))
    assert [
        file.name for file in (ROOT / "manifests/examples").rglob("*.yaml") if file.stem not in tests
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        if not target.exists():
            broken.append(file)
        elif anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            if anchor not in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}:
                broken.append(f"{file}#{anchor}")
    assert broken == []

import codecs
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from device_plugin.config import reader
from device_plugin.config.schema import Config, Cpu
from device_plugin.model.errors import UserError
from device_plugin.node.config_file import ConfigFile
from device_plugin.vendors import FAMILIES

CLEAN = "placement: spread\ncordon: ['0000:18:00.0']\ncpu:\n  enabled: true\n  reserved: '0'\n"
MEANT = Config(placement="spread", cordon=("0000:18:00.0",), cpu=Cpu(enabled=True, reserved="0"))


def parse(data):
    return reader.parse(data.encode() if isinstance(data, str) else data, FAMILIES)


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(codecs.BOM_UTF8 + CLEAN.encode(), id="byte-order-mark"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.replace("'", ""), id="unquoted-address-and-cpu-list"),
        pytest.param(CLEAN.replace("0000:18", "18"), id="address-from-lspci"),
        pytest.param(CLEAN.replace("0000:18", "00000000:18"), id="address-from-nvidia-smi"),
        pytest.param(f"---\n# ours\n{CLEAN}pools:\n...\n", id="markers-and-an-empty-key"),
        pytest.param(json.dumps(yaml.safe_load(CLEAN), indent="\t"), id="json-with-tabs"),
    ],
)
def test_a_file_as_people_save_it_means_the_same(saved):
    assert parse(saved) == MEANT


@pytest.mark.parametrize("text", ["", "\n", "# nothing\n", "---\n", "{}", "\ufeff"])
def test_an_empty_file_is_the_defaults(text):
    assert parse(text) == Config()


def test_an_address_counts_in_either_letter_case():
    assert parse("cordon: [0000:BB:00.0, 10000:0a:00.1]").cordon == ("0000:bb:00.0", "10000:0a:00.1")


def test_the_sriov_operators_own_file_is_accepted():
    config = parse(
        '{"resourceList": [{"resourceName": "net", "SelectorObj": null,'
        ' "selectors": {"vendors": ["15b3"], "IsRdma": true, "NeedVhostNet": false}}]}'
    )
    (entry,) = config.resource_list
    assert (entry.resource, entry.selectors[0].is_rdma) == ("intel.com/net", True)


def test_pci_ids_stay_text():
    config = parse("resourceList: [{resourceName: a, selectors: {vendors: [8086], devices: [0100, 10e5]}}]")
    assert config.resource_list[0].selectors[0].devices == ("0100", "10e5")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("api: auto\nplacment: pack", ["line 2", "'placment'", "Did you mean 'placement'"]),
        ("groupBy: numa", ["'groupBy'", "belongs at cpu.groupBy"]),
        ("cpu:\n  placement: pack", ["line 2", "'cpu.placement'", "the top level"]),
        ("placement: spred", ["placement", "pack, spread", "Did you mean 'spread'"]),
        ("api: dra\napi: auto", ["line 2", "'api' is repeated"]),
        ("cpu:\n\tenabled: true", ["line 2", "tab"]),
        ("api: dra\n---\nplacement: pack", ["line 2", "a second document", "Remove this `---`"]),
        ("```yaml\napi: dra\n```", ["line 1", "'```yaml'"]),
        ("api: dra\nplacement:\u00a0pack: x: y", ["line 2", "placement:\\xa0pack"]),
        ("cpu: {enabled: maybe}", ["cpu.enabled", "true or false"]),
        ("cpu: {reserved: 3-1}", ["cpu.reserved", "CPU list"]),
        ("cpu: {reserved: 0-99999999}", ["cpu.reserved", "limit"]),
        ("cpu: true", ["cpu must be a mapping"]),
        ("- a", ["must be a mapping"]),
        ("cordon: [accel3]", ["cordon[0]", "PCI address"]),
        ("ignoreFamilies: [nvdia]", ["ignoreFamilies[0]", "Did you mean 'nvidia'"]),
        ("pools: [{family: nic}]", ["pools[0]", "'resource'"]),
        ("pools: [{family: nic, resource: nic}]", ["pools[0].resource", "domain"]),
        ("pools: [{family: amd, resource: a.b/c, replicas: 99999}]", ["replicas", "1 to 1024"]),
        ("pools: [{family: amd, resource: a.b/c, moveIntoPod: true}]", ["moveIntoPod", "family: nic"]),
        ("sharing: {mps: {}}", ["'sharing.mps'", "not supported"]),
        ("resourceList: [{resourceName: a, selectors: {vdpaType: vhost}}]", ["vdpaType", "not supported"]),
        ("topologyFile: /a/../../b", ["topologyFile", "absolute path"]),
        (b"\xff\x00\xfe", ["not text", "UTF-8"]),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_its_fix(text, words):
    with pytest.raises(UserError) as refusal:
        parse(text)
    assert [word for word in words if word not in str(refusal.value)] == []


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("#" * (reader.MAX_BYTES + 1), id="bytes"),
        pytest.param("cordon: " + "[" * 50, id="depth"),
        pytest.param("cordon: [" + "0000:18:00.0," * 50_000 + "]", id="values"),
        pytest.param(
            "pools: [&p {resource: a.b/c, family: nic, models: [" + "a," * 999 + "]}" + ",*p" * 999 + "]",
            id="aliases",
        ),
    ],
)
def test_a_file_past_a_limit_is_refused(text):
    with pytest.raises(UserError, match="limit"):
        parse(text)


KEYS = st.sampled_from(["api", "cpu", "pools", "family", "resource", "reserved", "resourceList", "selectors"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=6) | st.sampled_from(["nic", "a.b/c", "dra"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(VALUES.map(yaml.safe_dump) | st.binary(max_size=40))
def test_any_file_is_a_config_or_a_clear_error(data):
    try:
        outcome = parse(data)
    except UserError as error:
        outcome = str(error)
    assert isinstance(outcome, Config) or outcome.startswith("config")


def test_a_missing_file_names_the_fix(tmp_path):
    with pytest.raises(UserError, match=r"No such file.*--config"):
        ConfigFile(tmp_path / "none.yaml")


def test_a_half_written_file_is_never_taken(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(CLEAN)
    file = ConfigFile(path)
    path.write_text("")
    assert file.reread() == MEANT
    path.write_text("api: dra")
    assert [file.reread().api, file.reread().api] == ["auto", "dra"]

"""`topology` in each of its forms."""

import re
from xml.etree import ElementTree

import pytest

from device_plugin.simulate.hosts import HOSTS, write_host
from device_plugin.status.server import StatusServer
from tests.operating import picture
from tests.operating.commands import place, run, run_json


def texts(svg):
    return [each.text or "" for each in ElementTree.fromstring(svg).findall(".//{*}text")]


@pytest.mark.parametrize("name", HOSTS)
def test_every_form_shows_every_device_and_text_fits_80_columns(tmp_path, name):
    write_host(name, tmp_path / "host")
    addresses = {device["address"] for device in run_json(tmp_path, "topology")["devices"]}
    assert bool(addresses) == (name != "empty")
    for form in ("tree", "matrix"):
        result = run(tmp_path, "topology", "-o", form)
        assert result.exit_code == 0
        assert result.stdout.isascii()
        assert max(map(len, result.stdout.splitlines())) <= 80
        assert all(address in result.stdout for address in addresses)
    drawn = {text.partition("/")[0] for text in texts(run(tmp_path, "topology", "-o", "svg").stdout)}
    assert addresses <= drawn


def test_tree_nests_switches_and_says_why_a_device_is_not_offered(sysfs, tmp_path):
    sysfs.gaudi("0000:18:00.0", index=3, module=6, switches=["0000:11:00.0", "0000:14:00.0"])
    sysfs.nic("0000:19:00.0", name="rail", verbs=1, rdma_device="mlx5_0", switches=["0000:11:00.0"])
    sysfs.nic("0000:e5:00.0", name="disk", verbs=2, rdma_device="mlx5_1", numa_node=-1)
    assert run(tmp_path, "topology").stdout.splitlines() == [
        "Socket 0",
        "`- NUMA node 0: CPUs 0-1,4-5",
        "   `- PCIe switch 0000:11:00.0",
        "      |- PCIe switch 0000:14:00.0",
        "      |  `- 0000:18:00.0  accel3 module 6  GAUDI2    habana.ai/gaudi",
        "      `- 0000:19:00.0     mlx5_0           ConnectX  rdma/nic",
        "Socket 1",
        "`- NUMA node 1: CPUs 2-3,6-7",
        "No NUMA node",
        "`- 0000:e5:00.0           mlx5_1           ConnectX  not offered",
        "     it shares no PCIe switch with an accelerator. To offer it, add a pool",
        "",
        "Offers 1 habana.ai/gaudi, 1 rdma/nic.",
    ]


def test_matrix_uses_each_of_nccls_words(sysfs, tmp_path):
    outer, inner = "0000:01:00.0", "0000:04:00.0"
    places = [
        {"switches": [outer], "hive": 7},
        {"switches": [outer]},
        {"switches": [outer, inner]},
        {},
        {"root": "pci0000:40"},
        {"numa_node": 1, "root": "pci0000:80"},
        {"numa_node": 1, "root": "pci0000:80", "hive": 7},
    ]
    for number, where in enumerate(places):
        sysfs.amd(f"0000:9{number}:00.0", card=number, render=128 + number, **where)
    first_row = run(tmp_path, "topology", "-o", "matrix").stdout.splitlines()[1]
    assert first_row.split() == ["A0", "X", "PIX", "PXB", "PHB", "NODE", "SYS", "NVL"]


def test_text_from_the_host_stays_text(sysfs, tmp_path):
    sysfs.gaudi("0000:18:00.0", index=0, module=0, model="<a>&\x1b[2J")
    assert r"<a>&\x1b[2J" in texts(run(tmp_path, "topology", "-o", "svg").stdout)
    assert r"<a>&\x1b[2J" in run(tmp_path, "topology").stdout


def test_picture_has_holders_only_from_this_hosts_agent(rig, tmp_path):
    rig.start_agent()
    rig.attach(StatusServer(rig.node))
    place(rig, "holder", cards="18")
    twin = write_host("reference", tmp_path).root
    assert "holder" in texts(run(rig.paths, "topology", "-o", "svg").stdout)
    assert "holder" not in texts(run(rig.paths, "topology", "-o", "svg", "--host-root", twin).stdout)


def test_picture_in_the_docs_is_fresh():
    assert picture.FILE.read_text() == picture.draw(), "run python -m tests.operating.picture"


def test_docs_name_every_command_and_flag(tmp_path):
    docs = picture.FILE.with_name("commands.md").read_text()
    commands = re.findall(r"(?m)^  ([a-z]+)  ", run(tmp_path, "--help").stdout)
    assert len(commands) == 8
    for command in commands:
        flags = set(re.findall(r"(?m)^  (?:-\w, )?(--[a-z-]+)", run(tmp_path, command, "--help").stdout))
        assert f"## {command}\n" in docs
        assert [flag for flag in flags if flag not in docs] == []

import json

import pytest
from click.testing import CliRunner

from device_plugin.cli import main
from device_plugin.simulate.hosts import write_host

GAUDI = "habana.ai/gaudi"


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    roots = {name: tmp_path_factory.mktemp(name) for name in ("reference", "nvidia")}
    for name, root in roots.items():
        write_host(name, root)
    return roots


@pytest.fixture
def run(roots, tmp_path):
    def run(line, config="", host="reference"):
        (tmp_path / "config.yaml").write_text(config)
        paths = ["--host-root", str(roots[host]), "--config", str(tmp_path / "config.yaml")]
        return CliRunner().invoke(main, ["plan", *line.split(), *paths], catch_exceptions=False)

    return run


def test_four_cards_are_shown_with_their_node_variables_and_reasons(run):
    result = run(f"{GAUDI}=4")
    assert result.exit_code == 0
    lines = result.stdout.splitlines()
    assert lines[1:5] == [f"  0000:{bus}:00.0  NUMA node 0" for bus in ("18", "3c", "4b", "5d")]
    assert "  - All on NUMA node 0." in lines
    assert "HABANA_VISIBLE_DEVICES=0,2,4,5" in lines


@pytest.mark.parametrize("in_use", ["0000:3c:00.0", "3C:00.0", "0000:18:00.0,0000:4b:00.0"])
def test_devices_in_use_are_avoided(run, in_use):
    assert "HABANA_VISIBLE_DEVICES=1,3,6,7" in run(f"{GAUDI}=4 --in-use {in_use}").stdout


def test_json_has_cards_nics_and_cpus_side_by_side(run):
    plan = json.loads(
        run(f"rdma/nic=1 cpu=2 {GAUDI}=1 --in-use 9a:00.0 -o json", "cpu: {enabled: true}").stdout
    )
    assert [each["devices"] for each in plan["resources"]] == [
        [{"id": f"0000:{bus}:00.0", "address": f"0000:{bus}:00.0", "numaNode": 1}] for bus in ("bb", "bc")
    ]
    assert plan["env"]["PCIDEVICE_RDMA_NIC"] == "0000:bc:00.0"
    assert plan["cpu"]["cpus"] == "9,25"


def test_cpus_that_the_config_does_not_give_are_marked(run):
    assert "only if the config has cpu.enabled: true" in run("cpu=2").stdout


def test_the_kubelet_picks_the_node_before_the_agent_can_pack(run):
    assert "0000:bb:00.0" in run(f"{GAUDI}=1 --in-use 9a:00.0").stdout
    restricted = run(f"{GAUDI}=1 --in-use 9a:00.0 --policy restricted").stdout
    assert "the kubelet picks NUMA node 0 first" in restricted
    assert "0000:18:00.0" in restricted
    assert "does not ask the agent" in run(f"{GAUDI}=4 --policy restricted").stdout


def test_cordoned_cards_count_as_listed_so_restricted_rejects_a_split(run):
    cordon = "cordon: ['0000:18:00.0', '0000:9a:00.0']"
    assert "Across NUMA nodes 0 and 1" in run(f"{GAUDI}=4", cordon).stdout
    result = run(f"{GAUDI}=4 --policy restricted", cordon)
    assert result.exit_code == 1
    assert "TopologyAffinityError" in result.stderr


def test_cpus_count_for_the_kubelet_only_with_its_static_manager(run):
    request = f"{GAUDI}=8 cpu=4 --policy restricted"
    assert run(request).exit_code == 0
    result = run(f"{request} --cpu-manager static")
    assert result.exit_code == 1
    assert "at least cpu=17" in result.stderr
    assert run(f"{GAUDI}=8 cpu=17 --policy restricted --cpu-manager static").exit_code == 0


def test_a_replica_in_use_loads_its_card_and_a_limit_of_one_is_kept(run):
    config = (
        "sharing: {timeSlicing: {failRequestsGreaterThanOne: true, resources: [{name: gpu, replicas: 2}]}}"
    )

    def device(extra=""):
        plan = json.loads(run(f"nvidia.com/gpu=1 -o json {extra}", config, "nvidia").stdout)
        return plan["resources"][0]["devices"][0]

    first = device()
    assert device(f"--in-use {first['id']}")["address"] != first["address"]
    assert "failRequestsGreaterThanOne" in run("nvidia.com/gpu=2", config, "nvidia").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{GAUDI}=9", "8 of 8 are free. Ask for at most 8"),
        ("cpu=999999999", "cpu=999999999 does not fit"),
        ("habana.ai/guadi=1", f"Did you mean '{GAUDI}'?"),
        ("gaudi=1", f"Did you mean '{GAUDI}'?"),
        (GAUDI, "Write RESOURCE=N"),
        (f"{GAUDI}=-1", "Write RESOURCE=N"),
        ("cpu=1.5", "whole number"),
        ("cpu=1 cpu=2", "twice"),
        (f"{GAUDI}=1 --in-use 0000:77:00.0", "no device of this host"),
        (f"{GAUDI}=1 --in-use accel0", "no device of this host"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(run, line, message):
    result = run(line)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr

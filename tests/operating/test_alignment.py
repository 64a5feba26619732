"""Which containers count as misaligned."""

import pytest
from msgspec.structs import replace

from device_plugin.config.schema import Config
from device_plugin.host.scan import read_host
from device_plugin.model.holds import Claim, ClaimedDevice, CpuRequest, Pod
from device_plugin.node import alignment
from device_plugin.node.inventory import inventory
from device_plugin.placement.plan import Request, plan
from device_plugin.simulate.hosts import write_host
from tests.rig import GAUDI, NIC, Rig


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    roots = {name: write_host(name, folder / name).root for name in ("reference", "nvidia", "amd")}
    return {name: inventory(read_host(root, Config()), Config()) for name, root in roots.items()}


def problems(found, buses, cpus=()):
    held = [device for device in found.devices if device.address[5:7] in buses.split()]
    judge = alignment.Judge(found, frozenset(cpu.id for cpu in found.cpus))
    cards, nics = ([each for each in held if (each.kind == "nic") == nic] for nic in (False, True))
    return list(judge.problems(cards, nics, frozenset(cpus)))


@pytest.mark.parametrize(
    ("buses", "cpus"),
    [
        pytest.param("18 3c 4b 5d", (), id="one-numa-node"),
        pytest.param("18 3c 4b 5d 9a bb ca db", (), id="all-eight-cannot-be-narrower"),
        pytest.param("18 3c 4b 9a bb", (), id="five-cannot-be-narrower"),
        pytest.param("18 19", (0, 1), id="card-nic-and-cpus-together"),
        pytest.param("18 19 3d 4c 5e 9b", (), id="more-nics-than-the-node-has"),
        pytest.param("18", [*range(9), *range(16, 24)], id="more-cpus-than-the-node-has"),
        pytest.param("", (0, 1), id="cpus-alone"),
    ],
)
def test_set_that_could_not_be_closer_is_aligned(hosts, buses, cpus):
    assert problems(hosts["reference"], buses, cpus) == []


@pytest.mark.parametrize(
    ("buses", "cpus", "problem"),
    [
        ("18 9a", (), "its 2 cards span NUMA nodes 0, 1, and would fit in 1"),
        ("19 9b", (), "its 2 NICs span NUMA nodes 0, 1, and would fit in 1"),
        ("18 9b", (), "NIC 0000:9b:00.0 is on NUMA node 1, and its cards on NUMA node 0"),
        ("18 3d", (), "0 of 1 possible card and NIC pairs share a PCIe switch"),
        ("18 3c 4b 9a bb 19 3d 4c 5e", (), "3 of 4 possible card and NIC pairs share a NUMA node"),
        ("18", (0, 8, 9), "CPUs 8-9 are on NUMA node 1, and its devices on NUMA node 0"),
        ("", (0, 8), "its 2 CPUs span NUMA nodes 0, 1, and would fit in 1"),
    ],
)
def test_misaligned_set_says_what_is_apart(hosts, buses, cpus, problem):
    assert problems(hosts["reference"], buses, cpus) == [problem]


def test_staying_on_a_fabric_that_crosses_numa_nodes_is_aligned(hosts):
    islands = {"18": "a", "9a": "a", "3c": "b", "bb": "b"}
    found = hosts["reference"]
    offers = [
        replace(o, device=replace(o.device, island=islands.get(o.device.id[5:7]))) for o in found.offers
    ]
    bridged = replace(found, offers=tuple(offers), devices=tuple(offer.device for offer in offers))
    assert problems(bridged, "18 9a") == []
    assert problems(bridged, "18 3c") == ["its 2 cards span 2 fabric islands, and would fit in 1"]


@pytest.mark.parametrize("name", ["reference", "nvidia", "amd"])
def test_what_placement_gives_on_an_empty_host_is_aligned(hosts, name):
    found = hosts[name]
    resource = next(offer.resource for offer in found.offers if offer.resource != NIC)
    for cards in range(1, 9):
        for nics in range(max(cards, 4) + 1):
            result = plan(found, Request(devices={resource: cards} | ({NIC: nics} if nics else {})))
            buses = " ".join(device.address[5:7] for each in result.resources for device in each.devices)
            assert problems(found, buses) == [], (cards, nics)


def test_claim_counts_for_the_containers_that_use_it():
    with Rig(config={"cpu": {"enabled": True}}) as rig:
        kubelet = rig.start_agent()
        kubelet.record("uid", {GAUDI: kubelet.allocate(GAUDI, ["0000:18:00.0"])})
        rig.node.set_nri_connected(True)
        nic = ClaimedDevice(request="nic", name="nic", key="0000:19:00.0")
        claim = Claim(uid="c", namespace="ml", name="extras", pods=("uid",), devices=(nic,))
        rig.node.prepare(claim, [CpuRequest(request="cpus", count=2, among=frozenset(range(8, 16)))])
        assert {each.name for each in alignment.containers(rig.node.snapshot())} == {"main", None}

        rig.node.set_pods([Pod(uid="uid", namespace="ml", name="job", claims={"main": ("extras",)})])
        (main,) = alignment.containers(rig.node.snapshot())

    assert (len(main.cards), len(main.nics), len(main.cpus), main.aligned) == (1, 1, 2, False)
    assert "are on NUMA node 1, and its devices on NUMA node 0" in main.problems[0]

"""Cards and NICs that the real kubelet asks for one resource at a time end up on the same PCIe switches."""

import pytest

from device_plugin.simulate.hosts import REFERENCE_CARDS
from tests.e2e.harness import container, wait_until
from tests.rig import GAUDI, NIC

NIC_BESIDE = {str(index): f"0000:{bus + 1:02x}:00.0" for bus, index, _, _ in REFERENCE_CARDS}
REPORT = "echo $HABANA_VISIBLE_DEVICES $PCIDEVICE_RDMA_NIC"
CARD, ONE, TWO, FOUR = {GAUDI: 1}, *({GAUDI: count, NIC: count} for count in (1, 2, 4))

# Each burst is the pods that leave, and then those that come at once. Nothing asks for a NIC alone, so
# every free card's NIC is free, and whatever the kubelet offers holds a pair.
BURSTS = (
    ("", {"a": {"main": ONE}, "b": {"main": CARD}, "c": {"main": TWO}, "d": {"main": FOUR}}),
    ("a d", {"e": {"left": ONE, "right": ONE}, "f": {"init": ONE, "main": TWO}, "g": {"main": CARD}}),
    (
        "b c e",
        {"h": {"left": ONE, "card": CARD, "right": ONE}, "i": {"init": ONE, "main": ONE}, "j": {"main": ONE}},
    ),
    (
        "f h i j",
        {
            "k": {"init": ONE, "first": ONE, "second": ONE, "third": ONE},
            "l": {"left": ONE, "right": ONE},
            "m": {"left": ONE, "right": ONE},
        },
    ),
)


def create(cluster, name, limits):
    init = [container("init", limits["init"], command=REPORT)] if "init" in limits else []
    waiting = f"{REPORT}; trap exit TERM; sleep 1d & wait"
    main = [container(each, limits[each], command=waiting) for each in limits if each != "init"]
    return cluster.create_pod(name, init=init, containers=main)


def play(cluster, bursts):
    """Return, for each container with cards and NICs, the NICs beside its cards and those that it got."""
    seen = {}
    for leaving, coming in bursts:
        for name in leaving.split():
            cluster.delete("Pod", name, grace=1)
        for name in leaving.split():
            wait_until(lambda name=name: cluster.pod(name).get() is None, f"{name} to go")
        for pod in [create(cluster, name, limits) for name, limits in coming.items()]:
            pod.wait_running()
            for name in (name for name, limits in coming[pod.name].items() if NIC in limits):
                cards, nics = (each.split(",") for each in pod.logs(name).split())
                seen[f"{pod.name}/{name}"] = {NIC_BESIDE[card] for card in cards}, set(nics)
    return seen


def unpaired(seen):
    return {name: (beside, got) for name, (beside, got) in seen.items() if beside != got}


@pytest.mark.every_version
@pytest.mark.kubelet(policy="none")
def test_every_container_in_bursts_of_mixed_pods_gets_pairs_under_none(cluster, agent):
    agent.start(simulate="reference", wait_for={GAUDI: 8, NIC: 8})
    seen = play(cluster, BURSTS[:3])
    assert (len(seen), unpaired(seen)) == (12, {})


def test_every_container_gets_pairs_under_restricted_when_the_offers_hold_them(cluster, agent):
    agent.start(simulate="reference", wait_for={GAUDI: 8, NIC: 8})
    seen = play(cluster, BURSTS)
    assert (len(seen), unpaired(seen)) == (20, {})

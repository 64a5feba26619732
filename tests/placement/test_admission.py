import random
from functools import reduce
from itertools import product
from operator import and_

import pytest

from device_plugin.placement.admission import Demand, KubeletOffer, Rejection, admit, kubelet_offer


def demand(resource, count, listed, free=None):
    return Demand(
        resource=resource,
        count=count,
        listed=dict(enumerate(listed)),
        free=dict(enumerate(free or listed)),
        cpus=resource == "cpu",
    )


def gpus(count, free=None):
    return demand("gpu", count, [4, 4], free)


@pytest.mark.parametrize(
    ("demands", "policy", "nodes"),
    [
        pytest.param([gpus(2)], "none", None, id="none-gives-no-mask"),
        pytest.param([gpus(1, [4, 1])], "restricted", {0}, id="the-lowest-node-not-the-fullest"),
        pytest.param([gpus(4, [3, 4])], "single-numa-node", {1}, id="the-node-that-fits"),
        pytest.param([gpus(8), demand("cpu", 17, [16, 16])], "restricted", {0, 1}, id="both-need-two"),
        pytest.param([gpus(4, [3, 3])], "best-effort", {0, 1}, id="best-effort-admits-a-split"),
        pytest.param([gpus(8), demand("nic", 1, [4, 4])], "best-effort", {0, 1}, id="the-widest-need-wins"),
        pytest.param([gpus(8), demand("nic", 0, [4, 4])], "restricted", {0, 1}, id="zero-is-no-request"),
        pytest.param(
            [Demand(resource="gpu", count=3, listed={None: 4}, free={None: 4})],
            "single-numa-node",
            None,
            id="no-topology-gives-no-hint",
        ),
    ],
)
def test_admitted(demands, policy, nodes):
    assert admit(demands, [0, 1], policy) == nodes


@pytest.mark.parametrize(
    ("demands", "policy", "cause", "fix"),
    [
        ([gpus(7, [3, 3])], "none", "gpu=7 does not fit: 6 of 8 are free", "at most 6"),
        (
            [gpus(4, [3, 3])],
            "restricted",
            "gpu=4 must fit 1 NUMA node, where at most 3 are free",
            "at most 3",
        ),
        ([gpus(5)], "single-numa-node", "gpu=5 must fit one NUMA node, and needs 2", "at most 4"),
        ([gpus(8), demand("cpu", 8, [16, 16])], "restricted", "cpu=8 needs 1 and gpu=8 needs 2", "cpu=17"),
        ([demand("cpu", 16, [16, 16], [14, 14])], "restricted", "at most 14 are free", "at most 14"),
        ([gpus(2, [2, 0]), demand("nic", 1, [1, 1], [0, 1])], "restricted", "nic=1 fits NUMA node 1", "same"),
    ],
)
def test_rejection_names_the_cause_and_the_fix(demands, policy, cause, fix):
    rejection = admit(demands, [0, 1], policy)
    assert cause in rejection.cause
    assert fix in rejection.fix


def test_nine_nodes_need_the_policy_none():
    assert admit([gpus(1)], range(9), "none") is None
    assert "9 NUMA nodes" in admit([gpus(1)], range(9), "best-effort").cause


def every_permutation(demands, nodes, policy):
    """Merge one hint of each resource in every way, as the kubelet does."""
    everywhere = (1 << nodes) - 1

    def within(counts, mask):
        return sum(number for node, number in counts.items() if mask >> node & 1)

    hints = []
    for each in demands:
        masks = range(1, everywhere + 1)
        if each.cpus:
            masks = [mask for mask in masks if all(each.listed[n] for n in range(nodes) if mask >> n & 1)]
        width = min(mask.bit_count() for mask in masks if within(each.listed, mask) >= each.count)
        hints.append([(m, m.bit_count() == width) for m in masks if within(each.free, m) >= each.count])
    if policy == "single-numa-node":
        hints = [[(m, True) for m, preferred in some if preferred and m.bit_count() == 1] for some in hints]
    merged = [
        (reduce(and_, (mask for mask, _ in picks)), set(picks) == {(picks[0][0], True)})
        for picks in product(*hints)
    ]
    if preferred := [mask for mask, is_preferred in merged if is_preferred]:
        return min(preferred, key=lambda mask: (mask.bit_count(), mask))
    if policy != "best-effort":
        return None
    wanted = max(min(mask.bit_count() for mask, _ in some) for some in hints)
    masks = sorted(mask for mask, _ in merged if mask) or [everywhere]
    narrow = [mask for mask in masks if mask.bit_count() <= wanted]
    return max(narrow, key=int.bit_count) if narrow else min(masks, key=int.bit_count)


def test_agrees_with_merging_every_permutation():
    for seed in range(600):
        rng = random.Random(seed)
        nodes, demands = rng.randint(1, 4), []
        for resource in rng.sample(["gpu", "nic", "cpu"], rng.randint(1, 3)):
            listed = [rng.randint(0, 4) for _ in range(nodes)]
            free = [rng.choice([number, rng.randint(0, number)]) for number in listed]
            if sum(free):
                demands.append(demand(resource, rng.randint(1, sum(free)), listed, free))
        for policy in ("best-effort", "restricted", "single-numa-node") if demands else ():
            result = admit(demands, range(nodes), policy)
            mask = None if isinstance(result, Rejection) else sum(1 << node for node in result)
            assert mask == every_permutation(demands, nodes, policy), seed


@pytest.mark.parametrize(
    ("nodes", "size", "expected"),
    [
        (None, 4, KubeletOffer(frozenset("abcd"))),
        ({0}, 1, KubeletOffer(frozenset("ab"))),
        ({0}, 2, KubeletOffer(frozenset("ab"), asks=False)),
        ({0}, 3, KubeletOffer(frozenset("abcd"), frozenset("ab"))),
    ],
)
def test_the_kubelet_offers_what_is_inside_its_mask(nodes, size, expected):
    assert kubelet_offer(nodes, {"a": 0, "b": 0, "c": 1, "d": None}, size) == expected

import random
from collections import Counter

import pytest

from device_plugin.model.cpus import Cpu, NumaNode, format_list, parse_list
from device_plugin.placement.cpus import choose_cpus


def machine(nodes=2, cores=8, threads=2, cores_per_cache=4):
    """`cores` on each node, two sockets, and a core's threads far apart, as Linux numbers them."""
    total = nodes * cores
    socket = {node: node * 2 // nodes for node in range(nodes)}
    cpus = [
        Cpu(id=n, core=n % total, l3=n % total // cores_per_cache, numa_node=n % total // cores)
        for n in range(total * threads)
    ]
    distances = {
        a: {b: 10 if a == b else 12 if socket[a] == socket[b] else 21 for b in socket} for a in socket
    }
    return cpus, [NumaNode(id=node, socket=socket[node], distances=distances[node]) for node in socket]


@pytest.mark.parametrize(
    ("busy", "count", "options", "expected"),
    [
        pytest.param("", 4, {}, "0-1,16-17", id="whole-cores"),
        pytest.param("0", 2, {}, "1,17", id="a-split-core-is-passed-over"),
        pytest.param("2", 1, {}, "18", id="one-cpu-takes-a-split-core"),
        pytest.param("2", 3, {}, "0,16,18", id="the-odd-cpu-takes-a-split-core"),
        pytest.param("0-1,16-17", 6, {}, "4-6,20-22", id="one-cache"),
        pytest.param("4-5,20-21", 4, {}, "6-7,22-23", id="the-fullest-cache-that-fits"),
        pytest.param("8,24", 2, {}, "9,25", id="pack-takes-the-fullest-node"),
        pytest.param("0,16", 2, {"strategy": "spread"}, "8,24", id="spread-takes-the-emptiest"),
        pytest.param("0,16", 2, {"near": [1]}, "8,24", id="the-devices-node-comes-first"),
        pytest.param("", 4, {"near": [0, 1]}, "0,8,16,24", id="devices-on-two-nodes-share-them"),
        pytest.param("9-15,25-31", 4, {"near": [1]}, "0,8,16,24", id="a-full-node-gives-what-it-has"),
        pytest.param("", 0, {}, "", id="none"),
    ],
)
def test_choice(busy, count, options, expected):
    chosen = choose_cpus(*machine(), frozenset(range(32)) - parse_list(busy), count, **options)
    assert format_list(chosen) == expected


def test_a_full_node_is_helped_by_the_nearest():
    cpus, nodes = machine(nodes=4)
    free = frozenset(cpu.id for cpu in cpus if cpu.numa_node != 2)
    assert {cpus[n].numa_node for n in choose_cpus(cpus, nodes, free, 6, near=[2])} == {3}


def test_two_nodes_are_taken_from_one_socket():
    cpus, nodes = machine(nodes=4)
    free = frozenset(cpu.id for cpu in cpus if cpu.numa_node != 1)
    assert {cpus[n].numa_node for n in choose_cpus(cpus, nodes, free, 20)} == {2, 3}


def test_a_host_without_numa_or_cache_information_is_served():
    assert choose_cpus([Cpu(id=n, core=n) for n in range(4)], [], frozenset({1, 2, 3}), 2, near=[0]) == {1, 2}


@pytest.mark.parametrize("count", [2, 7, 32])
def test_eight_equal_pods_spread_four_and_four_over_288_cpus(count):
    cpus, nodes = machine(cores=72, cores_per_cache=72)
    free, landed = frozenset(range(1, 288)), []
    for _ in range(8):
        chosen = choose_cpus(cpus, nodes, free, count, strategy="spread")
        free -= chosen
        landed += {cpus[n].numa_node for n in chosen}
    assert Counter(landed) == {0: 4, 1: 4}


def test_random_requests_get_free_cpus_on_the_fewest_nodes_in_whole_cores():
    for seed in range(1000):
        rng = random.Random(seed)
        threads = rng.choice([1, 2, 4])
        cpus, nodes = machine(rng.randint(1, 4), rng.choice([2, 4, 6]), threads, rng.choice([1, 2]))
        share = rng.random()
        free = frozenset(cpu.id for cpu in cpus if rng.random() < share**0.3)
        count = rng.randint(1, len(free) + 1)
        near = rng.sample(range(len(nodes)), rng.choice([0, rng.randint(1, len(nodes))]))
        options = {"near": near, "strategy": rng.choice(["pack", "spread"])}
        chosen = choose_cpus(cpus, nodes, free, count, **options)
        if count > len(free):
            assert chosen is None
            continue
        assert len(chosen) == count
        assert chosen <= free
        assert chosen == choose_cpus(rng.sample(cpus, len(cpus)), nodes, free, count, **options)

        room, used = (Counter(cpus[n].numa_node for n in some) for some in (free, chosen))
        if near:
            assert sum(used[node] for node in near) == min(count, sum(room[node] for node in near))
        else:
            assert sum(size for _, size in room.most_common(len(used) - 1)) < count
        for node, given in used.items():
            cores = (
                Counter(cpus[n].core for n in some if cpus[n].numa_node == node) for some in (free, chosen)
            )
            could, did = (list(sizes.values()).count(threads) for sizes in cores)
            assert did == min(could, given // threads), seed

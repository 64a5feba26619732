import random
from itertools import accumulate, combinations

import msgspec
import pytest

from device_plugin.placement import search
from device_plugin.placement.devices import Layout
from tests.placement import hosts, oracle
from tests.placement.hosts import CARD, NIC, address, offer


def buses(ids):
    return {int(id_[5:7], 16) for id_ in ids}


def cards(*numbers):
    return [address(number) for number in numbers]


def switches(offers, ids):
    return sorted(each.device.location.switch for each in offers for id_ in each.ids if id_ in ids)


def test_empty_reference_host_gives_four_cards_of_node_0_then_the_rest():
    offers = hosts.reference()
    layout, free = Layout(offers), hosts.ids(offers)
    first = layout.choose(CARD, 4, free[::-1])
    assert first == cards(0x18, 0x3C, 0x4B, 0x5D)
    assert layout.choose(CARD, 4, set(free) - set(first)) == cards(0x9A, 0xBB, 0xCA, 0xDB)


@pytest.mark.parametrize("small_pods", [3, 4])
@pytest.mark.parametrize("offers", [hosts.reference(), hosts.regular(8, 2)], ids=["groups", "no-groups"])
def test_small_pods_leave_a_whole_node_for_a_large_one(offers, small_pods):
    layout, free = Layout(offers), set(hosts.ids(offers))
    for _ in range(small_pods):
        free -= set(layout.choose(CARD, 1, free))
    assert layout.choose(CARD, 4, free) == hosts.ids(offers)[4:]


@pytest.mark.parametrize("replicas", [1, 4])
def test_spread_loads_the_nodes_in_turn(replicas):
    offers = hosts.regular(8, 2, replicas=replicas)
    node_of = {id_: each.device.location.numa_node for each in offers for id_ in each.ids}
    layout, free, nodes = Layout(offers), set(hosts.ids(offers)), []
    for _ in range(8):
        (chosen,) = layout.choose(CARD, 1, free, strategy="spread")
        free.remove(chosen)
        nodes.append(node_of[chosen])
    assert nodes == [0, 1] * 4


@pytest.mark.parametrize(("strategy", "on_node_0"), [("pack", 4), ("spread", 3)])
def test_a_set_across_nodes_fills_one_or_evens_them_out(strategy, on_node_0):
    offers = hosts.regular(8, 2)
    chosen = Layout(offers).choose(CARD, 6, hosts.ids(offers), strategy=strategy)
    assert sum(bus < 8 for bus in buses(chosen)) == on_node_0


@pytest.mark.parametrize("also_available", [True, False])
def test_an_init_containers_card_gets_its_neighbour(also_available):
    offers = hosts.reference()
    reused = cards(0xBB)
    free = [id_ for id_ in hosts.ids(offers) if also_available or id_ not in reused]
    assert Layout(offers).choose(CARD, 2, free, reused) == cards(0x9A, 0xBB)


@pytest.mark.parametrize("size", [0, 1, 2])
def test_must_includes_are_never_cut(size):
    offers = hosts.reference()
    assert Layout(offers).choose(CARD, size, hosts.ids(offers), cards(0xDB, 0x18)) == cards(0x18, 0xDB)


def test_seven_of_eight_come_from_the_offers_alone():
    offers = hosts.regular(8, 2, island=8)
    assert Layout(offers).choose(CARD, 7, hosts.ids(offers)) == hosts.ids(offers)[:7]


def test_a_bridge_matters_more_than_numa_nodes():
    offers = [offer(n, n, island=str(n // 2), links={address(n ^ 1): 12}) for n in range(4)]
    assert Layout(offers).choose(CARD, 2, cards(1, 2, 3)) == cards(2, 3)


def test_one_card_leaves_bridged_pairs_whole():
    offers = [offer(n, 0, island=str(n // 2)) for n in range(4)]
    assert Layout(offers).choose(CARD, 1, cards(0, 1, 3)) == cards(3)


def test_one_partition_comes_from_a_card_that_is_in_use_already():
    offers = hosts.regular(8, 2, partitions=8)
    free = [id_ for id_ in hosts.ids(offers) if id_ != f"{address(4)}/0"]
    layout = Layout(offers)
    assert layout.choose(CARD, 1, free) == [f"{address(4)}/1"]
    assert buses(layout.choose(CARD, 16, free)) == {0, 2}


def test_two_replicas_come_from_two_cards():
    offers = [offer(n, 0, replicas=4) for n in range(2)]
    chosen = Layout(offers).choose(CARD, 2, [offers[0].ids[2], *offers[1].ids])
    assert chosen == [offers[0].ids[2], offers[1].ids[0]]


def test_many_replicas_level_the_load():
    offers = [offer(n, 0, replicas=1024) for n in range(2)]
    chosen = Layout(offers).choose(CARD, 300, [*offers[0].ids[100:], *offers[1].ids])
    assert chosen == [*offers[0].ids[100:200], *offers[1].ids[:200]]


def test_a_link_that_one_end_reports_still_counts():
    offers = [offer(0, 0), offer(1, 0, links={address(2): 1, address(99): 4}), offer(2, 0)]
    assert Layout(offers).choose(CARD, 2, cards(0, 1, 2)) == cards(1, 2)


def test_an_inner_switch_breaks_a_tie_between_pairings():
    offers = [offer(n, 0, switches=("outer", f"inner {n}")) for n in range(2)]
    offers += [offer(n + 8, 0, resource=NIC, switches=("outer", f"inner {n}")) for n in range(2)]
    assert Layout(offers).choose(NIC, 1, cards(8, 9), got=cards(1)) == cards(9)


def test_a_shared_nic_beside_the_card_beats_an_idle_one():
    offers = [offer(n, 0, switches=(str(n),)) for n in range(2)]
    offers += [offer(n + 8, 0, resource=NIC, replicas=4, switches=(str(n),)) for n in range(2)]
    free = [*offers[2].ids, offers[3].ids[3]]
    assert buses(Layout(offers).choose(NIC, 1, free, got=cards(1))) == {9}
    assert buses(Layout(offers).choose(NIC, 1, free, taken=frozenset(cards(0)))) == {8}


def test_virtual_functions_are_one_to_a_card():
    offers = hosts.regular(8, 2, vfs=64)
    chosen = Layout(offers).choose(NIC, 4, hosts.ids(offers, NIC), got=cards(8, 10, 12, 14))
    assert chosen == cards(9, 11, 13, 15)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_nics_first_gives_the_same_pairs_as_cards_first(size):
    offers = hosts.reference()
    layout, all_cards, all_nics = Layout(offers), hosts.ids(offers), hosts.ids(offers, NIC)
    for busy in (busy for count in range(5) for busy in combinations(range(8), count)):
        taken = frozenset(ids[n] for ids in (all_cards, all_nics) for n in busy)
        free_cards, free_nics = set(all_cards) - taken, set(all_nics) - taken
        first_cards = layout.choose(CARD, size, free_cards, taken=taken)
        then_nics = layout.choose(NIC, size, free_nics, got=first_cards, taken=taken)
        first_nics = layout.choose(NIC, size, free_nics, taken=taken)
        then_cards = layout.choose(CARD, size, free_cards, got=first_nics, taken=taken)
        assert (then_cards, first_nics) == (first_cards, then_nics)
        assert switches(offers, first_cards) == switches(offers, then_nics)


@pytest.mark.parametrize("order", [(CARD, NIC), (NIC, CARD)])
def test_the_last_intact_pair_is_found(order):
    offers = hosts.reference()
    taken = frozenset(hosts.ids(offers)[:4] + hosts.ids(offers, NIC)[4:7])
    layout, got = Layout(offers), []
    for resource in order:
        got += layout.choose(resource, 1, set(hosts.ids(offers, resource)) - taken, got=got, taken=taken)
    assert sorted(got) == cards(0xDB, 0xDC)


def rewired(offers, change):
    return [
        msgspec.structs.replace(each, device=msgspec.structs.replace(each.device, **change(each.device)))
        for each in offers
    ]


@pytest.mark.parametrize("size", [2, 3, 13])
def test_sixteen_cards_with_islands_across_nodes_get_the_best_set(size):
    rng = random.Random(size)
    offers = rewired(hosts.regular(16, 4, per_switch=2), lambda device: {"island": rng.choice("abc")})
    free = rng.sample(hosts.ids(offers), 15)
    assert set(Layout(offers).choose(CARD, size, free)) == set(oracle.choose(offers, CARD, size, free))


def test_a_host_too_tangled_to_solve_still_keeps_its_bridges():
    offers = hosts.regular(64, 8, per_switch=2)
    free = random.Random(0).sample(hosts.ids(offers), 64)
    bridge = {id_: str(place // 2) for place, id_ in enumerate(free)}
    offers = rewired(offers, lambda device: {"island": bridge.get(device.id)})
    chosen = Layout(offers).choose(CARD, 32, free)
    assert (len(set(chosen)), len({bridge[id_] for id_ in chosen})) == (32, 16)


def test_a_host_too_tangled_to_solve_still_minds_numa_nodes_inside_an_island():
    offers = hosts.regular(64, 8, per_switch=2)
    island = {id_: str(place % 4) for place, id_ in enumerate(hosts.ids(offers))}
    offers = rewired(offers, lambda device: {"island": island.get(device.id)})
    assert Layout(offers).choose(CARD, 2, hosts.ids(offers)[4:]) == cards(16, 24)


def test_long_tables_combine_as_short_ones_do():
    rng = random.Random(0)

    def table():
        runs = (
            sorted(rng.choices(range(-99, 99), k=rng.randint(1, 40)))[::-1] for _ in range(rng.randint(1, 3))
        )
        return [0, *accumulate(gain for run in runs for gain in run)]

    for _ in range(100):
        limit = rng.randint(1, 150)
        a, b = table()[: limit + 1], table()[: limit + 1]
        counts = range(min(limit + 1, len(a) + len(b) - 1))
        best = [max(x + b[n - i] for i, x in enumerate(a) if 0 <= n - i < len(b)) for n in counts]
        assert search._combine(a, b, limit) == best


def test_first_fit_over_the_order_keeps_groups_and_pairs():
    offers = rewired(hosts.regular(8, 2), lambda d: {"groups": {2: str(int(d.id[5:7], 16) & 0b1010)}})
    layout = Layout(offers)
    assert layout.order(CARD) == cards(0, 4, 2, 6, 8, 12, 10, 14)
    assert layout.order(NIC) == cards(1, 5, 3, 7, 9, 13, 11, 15)


def test_the_order_has_one_replica_of_each_card_before_any_second():
    offers = [offer(0, 0, replicas=3), offer(1, 0, replicas=2)]
    assert [id_[6:] for id_ in Layout(offers).order(CARD)] == [
        f"{card}:00.0::{replica}" for card, replica in ["00", "10", "01", "11", "02"]
    ]


def test_explanation_names_the_node_the_group_and_the_pairs():
    offers = hosts.reference()
    lines = Layout(offers).explain(CARD, cards(0x18, 0x3C), hosts.ids(offers), got=cards(0x19, 0x4C))
    assert lines[:3] == [
        "All on NUMA node 0.",
        "A group that the vendor's collectives support: pair 3.",
        "Paired with a NIC of this container: 1 on the same PCIe switch, 1 on the same NUMA node.",
    ]

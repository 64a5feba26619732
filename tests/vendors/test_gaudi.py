import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from device_plugin.model.grant import merge
from device_plugin.simulate.hosts import write_host
from device_plugin.simulate.sysfs import Sysfs
from device_plugin.vendors import gaudi
from tests.scanning import A, B, look, offers, paths, resources, scan

layouts = pytest.mark.parametrize("layout", ["A", "B"])


@pytest.mark.parametrize(
    ("node", "indexes", "modules"), [(0, "0,2,4,5", "6,7,5,4"), (1, "1,3,6,7", "2,3,0,1")]
)
def test_each_node_of_the_reference_host_gets_its_own_numbers(tmp_path, node, indexes, modules):
    found = scan(write_host("reference", tmp_path)).offers
    grant = merge(o.grant for o in found if o.device.kind == "gaudi" and o.device.location.numa_node == node)
    assert grant.env == {
        "HABANA_VISIBLE_DEVICES": indexes,
        "HABANA_VISIBLE_MODULES": modules,
        "HL_VISIBLE_DEVICES": ",".join(f"/dev/accel/accel{index}" for index in indexes.split(",")),
    }


@layouts
def test_the_card_found_first_keeps_its_own_accel_and_verbs_numbers(sysfs, layout):
    sysfs.gaudi(A, index=3, module=5, verbs=7, hbl=1, layout=layout)
    sysfs.gaudi(B, index=0, module=3, verbs=3, hbl=7, layout=layout)
    grant = offers(sysfs)[A].grant
    assert grant.env["HABANA_VISIBLE_DEVICES"] == "3"
    assert paths(grant) == {"/dev/accel/accel3", "/dev/accel/accel_controlD3", "/dev/infiniband/uverbs7"}


def test_a_cards_own_rdma_device_is_no_nic(sysfs):
    sysfs.gaudi(A, index=0, module=0, verbs=1)
    assert resources(sysfs, "pools: [{resource: a.io/nic, family: nic}]") == {A: "habana.ai/gaudi"}


def shuffled(count):
    return st.permutations(range(count)).map(lambda numbers: numbers[:6])


@settings(max_examples=30)
@given(
    buses=shuffled(12),
    indexes=shuffled(14),
    modules=shuffled(8),
    verbs=shuffled(14),
    nodes=st.lists(st.sampled_from([0, 1, -1]), min_size=6, max_size=6),
    chosen=st.lists(st.integers(0, 5), min_size=1, unique=True),
    layout=st.sampled_from("AB"),
)
def test_every_number_leads_back_to_its_card(buses, indexes, modules, verbs, nodes, chosen, layout):
    addresses = [f"0000:{0x20 + 8 * bus:02x}:00.0" for bus in buses]
    with tempfile.TemporaryDirectory() as root:
        sysfs = Sysfs(Path(root))
        sysfs.cpus(2, 1)
        for n, address in enumerate(addresses):
            sysfs.gaudi(
                address,
                index=indexes[n],
                module=modules[n],
                verbs=verbs[n],
                hbl=n,
                layout=layout,
                numa_node=nodes[n],
            )
        found = offers(sysfs)
    assert [found[address].device.location.numa_node for address in addresses] == [
        None if node < 0 else node for node in nodes
    ]
    grant = merge(found[addresses[n]].grant for n in chosen)
    cards = sorted(chosen, key=indexes.__getitem__)
    assert grant.env == {
        "HABANA_VISIBLE_DEVICES": ",".join(str(indexes[n]) for n in cards),
        "HABANA_VISIBLE_MODULES": ",".join(str(modules[n]) for n in cards),
        "HL_VISIBLE_DEVICES": ",".join(f"/dev/accel/accel{indexes[n]}" for n in cards),
    }
    expected = {f"/dev/accel/{name}{indexes[n]}" for n in cards for name in ("accel", "accel_controlD")}
    assert paths(grant) == expected | {f"/dev/infiniband/uverbs{verbs[n]}" for n in cards}
    assert all(node.host_path == node.path for node in grant.nodes)


def test_an_unknown_module_leaves_the_variable_out_rather_than_short(sysfs):
    (sysfs.gaudi(A, index=0, module=4) / "module_id").unlink()
    sysfs.gaudi(B, index=1, module=5)
    env = merge(offer.grant for offer in scan(sysfs).offers).env
    assert env["HABANA_VISIBLE_DEVICES"] == "0,1"
    assert "HABANA_VISIBLE_MODULES" not in env


@pytest.mark.parametrize(("model", "island"), [("GAUDI3", None), ("GAUDI3 HL-338", "modules-4-7")])
def test_modules_form_groups_and_on_a_pcie_board_islands(sysfs, model, island):
    sysfs.gaudi(A, index=0, module=7, model=model)
    device = scan(sysfs).devices[0]
    assert (device.groups, device.island) == ({2: "modules-6-7", 4: "modules-4-7"}, island)


def test_the_hook_and_the_network_file_come_only_where_the_host_has_them(sysfs):
    sysfs.gaudi(A, index=0, module=0)
    before = offers(sysfs)[A].grant
    sysfs.touch(gaudi.HOOK, gaudi.NETWORK_FILE)
    after = offers(sysfs)[A].grant
    assert (before.hooks, before.mounts) == ((), ())
    assert [(hook.stage, hook.path) for hook in after.hooks] == [("createRuntime", gaudi.HOOK)]
    assert [mount.host_path for mount in after.mounts] == ["/etc/habanalabs/gaudinet.json"]


@layouts
@pytest.mark.parametrize(
    ("status", "faulty", "may_be_routine"),
    [
        ("Operational", False, False),
        ("In reset after device release", False, False),
        ("In reset", True, True),
        ("Needs reset", True, False),
        ("Disabled", True, False),
        ("", True, False),
    ],
)
def test_health_follows_the_status(sysfs, layout, status, faulty, may_be_routine):
    sysfs.gaudi(A, index=2, module=0, layout=layout)
    sysfs.write("sys/class/accel/accel2/device", status=status)
    reading = look(sysfs, offers(sysfs)[A].device)
    assert (bool(reading.fault), bool(reading.grace)) == (faulty, may_be_routine)


@layouts
def test_a_renumbered_card_never_shows_another_cards_status(sysfs, layout):
    sysfs.gaudi(A, index=0, module=0, layout=layout)
    stale = offers(sysfs)[A].device
    sysfs.unbind(A)
    assert "unloaded" in look(sysfs, stale).fault
    sysfs.gaudi(A, index=1, module=0, layout=layout)
    sysfs.gaudi(B, index=0, module=1, layout=layout)
    assert "no longer accel0" in look(sysfs, stale).fault
    assert look(sysfs, offers(sysfs)[A].device).fault is None

"""Random histories of both APIs, in which each side acts on a list that may be out of date."""

import contextlib
import itertools
import random

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from device_plugin.config.schema import Config, Cpu, Pool
from device_plugin.host.scan import read_host
from device_plugin.model.errors import Refusal
from device_plugin.model.holds import Claim, ClaimedDevice, CpuRequest
from device_plugin.node import inventory, kubelet_holds
from device_plugin.node.node import Node
from device_plugin.node.state import State, StateFile
from device_plugin.simulate.kubelet import Allocation
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from tests.rig import Clock, Rig, card

CARDS = [card(bus) for bus in ("18", "3c", "9a")]
POOLS = st.sampled_from(
    [
        (),
        (Pool(resource="example.com/renamed", family="amd"),),
        (Pool(resource="amd.com/gpu", family="amd", replicas=2),),
        (Pool(resource="example.com/shared", family="amd", addresses=(CARDS[0],), replicas=3),),
    ]
)
SOME_CARDS = st.frozensets(st.sampled_from(CARDS), max_size=1)


class History(RuleBasedStateMachine):
    @initialize()
    def boot(self):
        self.rig, self.clock = Rig(None), Clock()
        self.rig.sysfs.cpus(nodes=2, cores_per_node=2)
        for number, address in enumerate(CARDS):
            self.rig.sysfs.amd(address, card=8 * number, render=128 + 8 * number, numa_node=number // 2)
        (self.rig.paths.kubelet_dir / "pods").mkdir(parents=True)
        self.host = read_host(self.rig.paths.host_root, Config())
        self.devices = inventory.inventory(self.host, Config()).devices
        self.file, self.kubelet = StateFile(self.rig.paths.state_dir), self.rig.kubelet
        self.config = Config(cpu=Cpu(enabled=True, reserved="0"))
        self.broken = self.unplugged = self.split = frozenset()
        self.names = (f"pod{number}" for number in itertools.count())
        self.running = {}  # By pod: (key, replica) of each device, and its CPUs.
        self.claims = {}  # By pod: the IDs that the scheduler counts as allocated.
        self.kubelet.record("none", {})
        self.restart()
        self.lists_arrive()

    def teardown(self):
        if not hasattr(self, "rig"):
            return
        with self.rig, contextlib.closing(self.file):
            while self.running:
                self.pod_ends(random.Random(0))
            self.config = msgspec.structs.replace(self.config, cordon=())
            self.host_changes(frozenset(), frozenset(), frozenset())
            self.time_passes()
            snapshot = self.node.snapshot()
            every_id = sorted(id for offer in snapshot.inventory.offers for id in offer.ids)
            assert sorted(id for _, id in snapshot.claimable) == every_id
            assert (
                sorted(x.id for lines in snapshot.listings.values() for x in lines if x.healthy) == every_id
            )
            assert (snapshot.holds, snapshot.cpus.exclusive) == ((), frozenset())

    @rule()
    def restart(self):
        self.node = Node(self.rig.paths, self.config, self.file, self.file.load() or State(), self.clock)
        self.host_changes(self.broken, self.unplugged, self.split)
        self.node.set_nri_connected(True)

    @rule(broken=SOME_CARDS, unplugged=SOME_CARDS, split=SOME_CARDS)
    def host_changes(self, broken, unplugged, split):
        self.broken, self.unplugged, self.split = broken, unplugged, split
        devices = []
        for device in self.devices:
            if device.address in split:
                devices += [
                    msgspec.structs.replace(device, id=f"{device.id}-{n}-part", partition=n) for n in "01"
                ]
            elif device.address not in unplugged:
                devices.append(device)
        faults = {device.key: "broken" for device in devices if device.address in broken}
        self.node.set_host(self.config, inventory.build(self.host, self.config, devices), faults)
        self.node.refresh()
        self.node.save(State())

    @rule(pools=POOLS, cordon=SOME_CARDS)
    def config_is_edited(self, pools, cordon):
        self.config = msgspec.structs.replace(self.config, pools=pools, cordon=tuple(cordon))
        self.host_changes(self.broken, self.unplugged, self.split)

    @rule()
    def lists_arrive(self):
        self.shown = self.node.snapshot()

    @rule()
    def time_passes(self):
        for seconds in (kubelet_holds.CONFIRM_SECONDS, kubelet_holds.REWRITE_SECONDS):
            self.clock.ahead += seconds + 1
            self.kubelet.record("none", {})
            self.node.refresh()

    @rule(
        chance=st.randoms(use_true_random=False),
        size=st.integers(1, 2),
        asks=st.booleans(),
        fails=st.booleans(),
    )
    def kubelet_admits(self, chance, size, asks, fails):
        if not self.shown.listings:
            return
        resource = chance.choice(sorted(self.shown.listings))
        held = {
            id for name, each in self.kubelet.allocations.items() if name[2] == resource for id in each.ids
        }
        known = self.node.snapshot().listings.get(resource, ())
        free = sorted(
            {x.id for x in self.shown.listings[resource] if x.healthy} & {x.id for x in known} - held
        )
        if len(free) < size:
            return
        ids = self.node.prefer(resource, free, [], size) if asks else chance.sample(free, size)
        assert len(set(ids) & set(free)) == size
        with contextlib.suppress(Refusal):
            self.node.allocate(resource, [ids])
            if not fails:
                offers = self.node.snapshot().inventory.offers
                devices = {
                    (offer.device.key, id if "::" in id else None)
                    for id in ids
                    for offer in offers
                    if offer.device.id == id.partition("::")[0]
                }
                pod = next(self.names)
                self.kubelet.record(pod, {resource: Allocation(ids, api.ContainerAllocateResponse())})
                self.running[pod] = devices, frozenset()
                self.node.refresh()
                self.node.save(State())

    @rule(chance=st.randoms(use_true_random=False), size=st.integers(0, 2), cpus=st.integers(0, 3))
    def claim_is_prepared(self, chance, size, cpus):
        allocated = {id for ids in self.claims.values() for id in ids}
        free = [(offer, id) for offer, id in self.shown.claimable if id not in allocated]
        chosen, pod = chance.sample(free, min(size, len(free))), next(self.names)
        devices = tuple(
            ClaimedDevice(request="r", name=id, key=offer.device.key, replica=id if offer.shared else None)
            for offer, id in chosen
        )
        wanted = [CpuRequest(request="c", count=cpus, among=self.shown.cpus.online)] if cpus else []
        with contextlib.suppress(Refusal):
            claim = self.node.prepare(Claim(uid=pod, namespace="n", name=pod, devices=devices), wanted)
            self.claims[pod] = [id for _, id in chosen]
            self.running[pod] = (
                {(each.key, each.replica) for each in devices},
                claim.cpus.get("c", frozenset()),
            )

    @rule(count=st.integers(1, 3))
    def guaranteed_pod_starts(self, count):
        with contextlib.suppress(Refusal):
            pod = next(self.names)
            self.running[pod] = set(), self.node.pin(pod, "main", count).cpus

    @rule()
    def kubelet_loses_its_checkpoint(self):
        self.kubelet.allocations.clear()
        self.rig.paths.checkpoint.write_text("{")
        self.node.refresh()

    @precondition(lambda self: self.running)
    @rule(chance=st.randoms(use_true_random=False))
    def pod_ends(self, chance):
        pod = chance.choice(sorted(self.running))
        del self.running[pod]
        self.claims.pop(pod, None)
        self.node.unprepare(pod)
        self.node.unpin(lambda pin: pin.pod_uid == pod)
        if (self.rig.paths.kubelet_dir / "pods" / pod).exists():
            self.kubelet.remove(pod)

    @invariant()
    def nothing_is_in_two_containers(self):
        for (devices, cpus), (others, other_cpus) in itertools.combinations(self.running.values(), 2):
            assert not cpus & other_cpus
            for (key, replica), (other, other_replica) in itertools.product(devices, others):
                if key == other:
                    assert None not in (replica, other_replica)
                    assert replica != other_replica
                else:
                    assert not key.startswith(other)
                    assert not other.startswith(key)

    @invariant()
    def the_shared_cpus_never_run_out(self):
        assert self.node.snapshot().cpus.shared


History.TestCase.settings = settings(max_examples=60, stateful_step_count=40)
TestHistory = History.TestCase

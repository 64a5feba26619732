"""What pods get under the policy `none`, beside a plugin that states no preference."""

import random
from collections import Counter

from benchmarks import shapes
from benchmarks.stage import agent
from benchmarks.table import Table, alone
from device_plugin.config.schema import Config
from device_plugin.host.scan import read_host
from device_plugin.node.inventory import inventory
from tests.rig import NIC

ROUNDS = 32
CHURN = 400  # Pods.


class Pods:
    """Admits pods through the plugin, or takes free devices at random as the kubelet does without a hint."""

    def __init__(self, stage, *, ask):
        self.kubelet = stage.kubelet
        self._ask = ask
        self._chance = random.Random(0)
        self._running = {}
        self._admitted = 0
        devices = inventory(read_host(stage.paths.host_root, Config()), Config()).devices
        self._places = {device.id: device.location for device in devices}

    def free(self, resource):
        held = {id for pod in self._running.values() for id in pod.get(resource, ())}
        return sorted(self.kubelet.healthy(resource) - held)

    def admit(self, limits):
        self._admitted += 1
        name = f"pod-{self._admitted}"
        if self._ask:
            got = {resource: each.ids for resource, each in self.kubelet.admit(name, limits).items()}
        else:
            got = {resource: self._chance.sample(self.free(resource), n) for resource, n in limits.items()}
        self._running[name] = got
        return got

    def end(self, chance=None):
        """End all pods, or one at random. No real pod is gone a millisecond after its admission."""
        for name in [chance.choice(list(self._running)[:-1])] if chance else list(self._running):
            del self._running[name]
            if self._ask:
                self.kubelet.remove(name)

    def count(self, ids, place):
        return Counter(getattr(self._places[id], place) for id in ids)

    def pairs(self, cards, nics):
        return (self.count(cards, "switch") & self.count(nics, "switch")).total()


def run():
    rows = []
    for shape in (shapes.gaudi(), shapes.switch_fabric(8)):
        with agent(shape, [shape.resource, NIC]) as stage:
            sides = Pods(stage, ask=True), Pods(stage, ask=False)
            for figure, measure in (
                ("card and NIC on different switches", _unpaired),
                ("4-card pods across NUMA nodes, after four 1-card pods", crossing),
            ):
                ours, baseline = (measure(pods, shape.resource) for pods in sides)
                rows.append(alone(f"{shape.name}: {figure}", ours, "%", at_most=0, floor=baseline))
            ours, baseline = (_churn(pods, shape.resource) for pods in sides)
            rows += [alone(f"{shape.name}, churn: {n}", ours[n], "%", floor=baseline[n]) for n in ours]
    yield Table("Placement, with 8 cards and 8 NICs", rows, floor="No preference")


def crossing(pods, cards):
    crossed = 0
    for _ in range(ROUNDS):
        for _ in range(4):
            pods.admit({cards: 1})
        crossed += len(pods.count(pods.admit({cards: 4})[cards], "numa_node")) > 1
        pods.end()
    return crossed / ROUNDS


def _unpaired(pods, cards):
    paired = 0
    for _ in range(ROUNDS // 4):
        for _ in range(8):
            got = pods.admit({cards: 1, NIC: 1})
            paired += pods.pairs(got[cards], got[NIC])
        pods.end()
    return 1 - paired / (2 * ROUNDS)


def _churn(pods, cards):
    """Pods of 1, 2 or 4 cards arrive, half of them with as many NICs. Random ones end to make room."""
    chance, seen = random.Random(1), Counter()
    for _ in range(CHURN):
        size, with_nics = chance.choice((1, 1, 2, 2, 4)), chance.random() < 0.5
        while len(pods.free(cards)) < size:
            pods.end(chance)
        had_room = max(pods.count(pods.free(cards), "numa_node").values()) >= size
        got = pods.admit({cards: size, NIC: size} if with_nics else {cards: size})
        crossed = len(pods.count(got[cards], "numa_node")) > 1
        seen.update(several=size > 1, crossed=crossed, needless=crossed and had_room)
        if with_nics:
            seen.update(nics=size, paired=pods.pairs(got[cards], got[NIC]))
    pods.end()
    return {
        "pods of 2 or 4 cards across NUMA nodes": seen["crossed"] / seen["several"],
        "those that cross although one node had room": seen["needless"] / seen["several"],
        "NICs on their card's switch": seen["paired"] / seen["nics"],
    }

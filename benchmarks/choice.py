"""GetPreferredAllocation beside the floor."""

import random
import time
from statistics import median

from benchmarks import shapes
from benchmarks.stage import agent, empty_plugin, in_turns, preference, timed
from benchmarks.table import Table, against
from tests.rig import NIC

TARGETS = {8: 1.5, 16: 2, 64: 3}
SIZES = {8: (1, 2, 3, 4, 5), 16: (1, 2, 3, 4, 6, 8, 12), 64: (1, 2, 4, 8, 16, 32, 48)}
CALLS = 100  # Of each size, if there are that many free sets.
PODS = 40
PAUSE = 0.02  # For the agent to read a new checkpoint, which it does as soon as the file appears.

SHAPES = (
    shapes.gaudi(),
    *(shape(8) for shape in (shapes.switch_fabric, shapes.mesh, shapes.hives, shapes.sub_numa)),
    *(shape(16) for shape in (shapes.switch_fabric, shapes.mesh, shapes.hives, shapes.sub_numa)),
    *(shape(64) for shape in (shapes.switch_fabric, shapes.sub_numa)),
    shapes.cpx(8),
)
BUSY_SHAPES = (shapes.gaudi(), shapes.switch_fabric(16), shapes.switch_fabric(64))


def run():
    with empty_plugin() as floor:
        rows = [row for shape in SHAPES for row in _new_free_sets(shape, floor)]
        yield Table("GetPreferredAllocation: the slowest size, on new free sets", rows)
        rows = [row for shape in BUSY_SHAPES for row in _among_pods(shape, floor)]
        yield Table("GetPreferredAllocation: a pod's first call, while other pods come and go", rows)


def new_requests(ids, sizes, calls=CALLS):
    """Return requests of mixed sizes, no two alike, in which at least half of the devices are free."""
    chance, found = random.Random(0), {}
    for size in sizes:
        for _ in range(calls):
            free = chance.sample(ids, chance.randint(max(size + 1, len(ids) // 2), len(ids)))
            found[size, frozenset(free)] = preference(free, size)
    return chance.sample(list(found.values()), len(found))


def medians_by_size(requests, times):
    by_size = {}
    for request, seconds in zip(requests, times, strict=True):
        by_size.setdefault(request.container_requests[0].allocation_size, []).append(seconds)
    return {size: median(own) for size, own in by_size.items()}


def _new_free_sets(shape, floor):
    with agent(shape, [shape.resource, NIC]) as stage:
        for resource, noun in ((shape.resource, "cards"), (NIC, "NICs")):
            ids = sorted(stage.kubelet.healthy(resource))
            requests = new_requests(ids, SIZES[len(ids)])
            calls = stage.kubelet.plugins[resource].GetPreferredAllocation, floor.GetPreferredAllocation
            ours, empty = (medians_by_size(requests, times) for times in in_turns(calls, requests))
            _, size = max((ours[size] / empty[size], size) for size in ours)
            figure = f"{shape.name}, {size} of {len(ids)} {noun}"
            # A NIC is weighed against every partition, so the host's size sets the target.
            yield against(figure, ours[size], empty[size], "ms", at_most=TARGETS[shape.devices])


def _among_pods(shape, floor):
    """Pods with a card and a NIC hold half of the host. One leaves and one is recorded before each call."""
    chance, size = random.Random(0), shape.devices // 4
    with agent(shape, [shape.resource, NIC]) as stage:
        kubelet, pods = stage.kubelet, [f"first-{number}" for number in range(shape.devices // 2)]
        for pod in pods:
            kubelet.admit(pod, {shape.resource: 1, NIC: 1})
        for pause, when in ((PAUSE, f"{PAUSE * 1000:.0f} ms after"), (0, "straight after")):
            ours, empty = [], []
            for number in range(PODS):
                kubelet.remove(pods.pop(chance.randrange(len(pods))))
                pods.append(f"pod-{pause}-{number}")
                kubelet.admit(pods[-1], {shape.resource: 1, NIC: 1})
                request = preference(kubelet.free(shape.resource), size)
                ours.append(_after(pause, kubelet.plugins[shape.resource], request))
                # The floor must not share the CPUs with the agent's reading, and has had a call as lately.
                _after(PAUSE, floor, request)
                empty.append(_after(pause, floor, request))
            figure = f"{shape.name}, {size} of {shape.devices} cards, {when} a checkpoint"
            yield against(figure, median(ours), median(empty), "ms", at_most=TARGETS[shape.devices])


def _after(pause, plugin, request):
    if pause:
        time.sleep(pause)
    return timed(plugin.GetPreferredAllocation, request)

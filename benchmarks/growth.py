"""Each RPC and command at a usual size and at ten times that."""

import random
from statistics import median

from benchmarks import shapes
from benchmarks.choice import new_requests, slowest
from benchmarks.commands import host_commands
from benchmarks.shapes import NVIDIA
from benchmarks.stage import Stage, allocation, pre_start, preference, timed
from benchmarks.table import Table, growth
from tests.rig import NIC

CALLS = 15


def run():
    for title, measure, usual in (
        ("cards, with as many NICs", _devices, 64),
        ("replicas of 8 cards, half of them in one container each", _replicas, 64),
        ("CPUs", _cpus, 64),
    ):
        small, large = dict(measure(usual)), dict(measure(10 * usual))
        rows = [growth(figure, large[figure], small[figure], "ms") for figure in small]
        yield Table(f"Ten times the size: {10 * usual} {title}", rows, floor=f"At {usual}")


def _devices(count):
    with Stage(shapes.plain(count)) as stage:
        yield "Start to the first lists", stage.serve([NVIDIA, NIC])
        yield from _calls(stage, NVIDIA, "cards")
        yield from _calls(stage, NIC, "NICs")
        yield from host_commands(stage, runs=1)


def _replicas(count):
    config = {"sharing": {"timeSlicing": {"resources": [{"name": NVIDIA, "replicas": count // 8}]}}}
    with Stage(shapes.plain(8), config) as stage:
        yield "Start to the first lists", stage.serve([NVIDIA, NIC])
        kubelet = stage.kubelet
        ids = random.Random(0).sample(sorted(kubelet.healthy(NVIDIA)), count // 2)
        held = [kubelet.allocate(NVIDIA, [id]) for id in ids]
        for number, each in enumerate(held):
            kubelet.record(f"pod-{number}", {NVIDIA: each})
        call, request = kubelet.plugins[NVIDIA].GetPreferredAllocation, preference(kubelet.free(NVIDIA), 1)
        times = []
        for _ in range(CALLS):
            kubelet.record("pod-0", {NVIDIA: held[0]})
            times.append(timed(call, request))
        yield "GetPreferredAllocation straight after a checkpoint", median(times)
        yield from _calls(stage, NVIDIA, "replicas")
        yield from host_commands(stage, runs=1, only=["status"])


def _cpus(count):
    with Stage(shapes.plain(8, cores_per_node=count // 4), {"cpu": {"enabled": True}}) as stage:
        yield "Start to the first lists", stage.serve([NVIDIA, NIC])
        yield from host_commands(stage, runs=1, only=["topology", "plan"], wants=[f"cpu={count // 4}"])


def _calls(stage, resource, noun):
    """The requests grow with the host."""
    stage.rest()
    kubelet = stage.kubelet
    plugin, ids = kubelet.plugins[resource], sorted(kubelet.free(resource))
    requests = new_requests(ids, (1, len(ids) // 8, len(ids) // 2), CALLS)
    times = [timed(plugin.GetPreferredAllocation, request) for request in requests]
    yield f"GetPreferredAllocation of {noun}, the slowest size", slowest(requests, times)[0]
    some = ids[: len(ids) // 8]
    yield f"Allocate, an eighth of the free {noun}", _median(plugin.Allocate, allocation(some), CALLS)
    kubelet.record(noun, {resource: kubelet.allocate(resource, some)})
    yield f"PreStartContainer of those {noun}", _median(plugin.PreStartContainer, pre_start(some), 3)


def _median(call, request, count):
    return median(timed(call, request) for _ in range(count))

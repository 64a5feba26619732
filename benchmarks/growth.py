"""Each RPC and command at a usual size and at ten times that, in turns."""

import random
from functools import partial
from statistics import median

from benchmarks import shapes
from benchmarks.choice import medians_by_size, new_requests
from benchmarks.commands import host_commands
from benchmarks.shapes import NVIDIA
from benchmarks.stage import Stage, allocation, pre_start, preference, timed
from benchmarks.table import Table, growth
from tests.rig import NIC

USUAL = 64
CALLS = 15


def run():
    """Each kind of host yields its jobs: a name, a function that returns seconds, and how often to run it."""
    for title, jobs in (
        ("cards, with as many NICs", _devices),
        ("replicas of 8 cards, half of them in one container each", _replicas),
        ("CPUs", _cpus),
    ):
        rows = []
        for (figure, large, runs), (_, usual, _) in zip(jobs(10 * USUAL), jobs(USUAL), strict=True):
            times = zip(*((large(), usual()) for _ in range(runs)), strict=True)
            rows.append(growth(figure, *map(median, times), "ms"))
        yield Table(f"Ten times the size: {10 * USUAL} {title}", rows, floor=f"At {USUAL}")


def _devices(count):
    with Stage(shapes.plain(count)) as stage:
        yield _start(stage)
        yield from _calls(stage, NVIDIA, "cards")
        yield from _calls(stage, NIC, "NICs")
        yield from _commands(stage)


def _replicas(count):
    with Stage(shapes.plain(8), shapes.replicas(count)) as stage:
        yield _start(stage)
        kubelet = stage.kubelet
        ids = random.Random(0).sample(sorted(kubelet.healthy(NVIDIA)), count // 2)
        held = [kubelet.allocate(NVIDIA, [id]) for id in ids]
        for number, each in enumerate(held):
            kubelet.record(f"pod-{number}", {NVIDIA: each})

        def after_a_checkpoint():
            request = preference(kubelet.free(NVIDIA), 1)
            stage.rest()
            kubelet.record("pod-0", {NVIDIA: held[0]})
            return timed(kubelet.plugins[NVIDIA].GetPreferredAllocation, request)

        yield "GetPreferredAllocation straight after a checkpoint", after_a_checkpoint, 7
        yield from _calls(stage, NVIDIA, "replicas")
        yield from _commands(stage, only=["status"])


def _cpus(count):
    with Stage(shapes.plain(8, cores_per_node=count // 4), {"cpu": {"enabled": True}}) as stage:
        yield _start(stage)
        yield from _commands(stage, only=["topology", "plan"], wants=[f"cpu={count // 4}"])


def _start(stage):
    return "Start to the first lists", partial(stage.serve, [NVIDIA, NIC]), 1


def _commands(stage, **choice):
    return ((figure, once, 1) for figure, once in host_commands(stage, **choice))


def _calls(stage, resource, noun):
    """The requests grow with the host."""
    stage.rest()
    kubelet = stage.kubelet
    plugin, ids = kubelet.plugins[resource], sorted(kubelet.free(resource))
    requests = new_requests(ids, (1, len(ids) // 8, len(ids) // 2), CALLS)

    def choose():
        times = [timed(plugin.GetPreferredAllocation, each) for each in requests]
        return max(medians_by_size(requests, times).values())

    yield f"GetPreferredAllocation of {noun}, the slowest size", choose, 1
    some = ids[: len(ids) // 8]
    yield f"Allocate, an eighth of the free {noun}", partial(timed, plugin.Allocate, allocation(some)), CALLS
    kubelet.record(noun, {resource: kubelet.allocate(resource, some)})
    yield f"PreStartContainer of those {noun}", partial(timed, plugin.PreStartContainer, pre_start(some)), 3

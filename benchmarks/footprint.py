"""Start, memory, idle CPU and kubelet restarts, with 8 cards and 8 NICs."""

import time
from statistics import median

from benchmarks import shapes
from benchmarks.stage import Stage
from benchmarks.table import Table, against, alone
from tests.rig import GAUDI, NIC

STARTS = 9
IDLE_SECONDS = 20  # Two of the agent's full scans.
RESTARTS = 50


def run():
    with Stage(shapes.gaudi()) as ours, Stage() as floor:
        starts = []
        for _ in range(STARTS):
            ours.stop_agent()
            floor.stop_agent()
            starts.append((floor.serve_floor(), ours.serve([GAUDI, NIC]))[::-1])
        ours.rest()
        before = ours.cpu_seconds(), floor.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        idle = (ours.cpu_seconds() - before[0]) / IDLE_SECONDS
        floor_idle = (floor.cpu_seconds() - before[1]) / IDLE_SECONDS
        rows = [
            against("Start to the first lists", *map(median, zip(*starts, strict=True)), "ms", at_most=2),
            against("Resident memory", ours.memory(), floor.memory(), "MiB", at_most=1.3),
            alone("Idle CPU, of one core", idle, "%", at_most=0.005, floor=floor_idle),
            *_kubelet_restarts(ours),
        ]
        yield Table("Footprint on the device-plugin path", rows)


def _kubelet_restarts(stage):
    _restart_kubelet(stage)
    stage.rest()
    before = {what: stage.count(what) for what in ("task", "fd")}
    times = [_restart_kubelet(stage) for _ in range(RESTARTS)]
    stage.rest()
    yield alone(f"Kubelet restart to full lists, median of {RESTARTS}", median(times), "ms", at_most=0.1)
    yield alone("Kubelet restart to full lists, slowest", max(times), "ms")
    for what, name in (("task", "Threads"), ("fd", "Descriptors")):
        yield alone(
            f"{name} gained over them, from {before[what]}", stage.count(what) - before[what], "", at_most=0
        )


def _restart_kubelet(stage):
    kubelet = stage.kubelet
    kubelet.stop()
    began = time.perf_counter()  # Just before the new socket exists.
    kubelet.start()
    kubelet.wait(lambda: len(kubelet.healthy(GAUDI)) == len(kubelet.healthy(NIC)) == 8)
    return time.perf_counter() - began

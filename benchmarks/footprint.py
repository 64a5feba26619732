"""Start, memory, idle CPU and kubelet restarts, with 8 cards and 8 NICs."""

import time
from statistics import median

from benchmarks import shapes
from benchmarks.stage import Stage
from benchmarks.table import Table, against, alone
from tests.rig import GAUDI, NIC

STARTS = 7
IDLE_SECONDS = 20  # Two of the agent's full scans.
RESTARTS = 50


def run():
    with Stage(shapes.gaudi()) as ours, Stage(shapes.switch_fabric(8)) as nvml, Stage() as floor:
        starts = [_start_each(ours, nvml, floor) for _ in range(STARTS)]
        our_start, nvml_start, floor_start = map(median, zip(*starts, strict=True))
        our_idle, nvml_idle, floor_idle = _idle_shares([ours, nvml, floor])
        rows = [
            against("Start to the first lists", our_start, floor_start, "ms", at_most=2),
            against("Resident memory", ours.memory(), floor.memory(), "MiB", at_most=1.3),
            alone("Idle CPU, of one core", our_idle, "%", at_most=0.005, floor=floor_idle),
            *_kubelet_restarts(ours),
            against("With NVML: start", nvml_start, floor_start, "ms"),
            against("With NVML: memory, with child processes", nvml.memory(), floor.memory(), "MiB"),
            alone("With NVML: idle CPU, with child processes", nvml_idle, "%", floor=floor_idle),
        ]
    yield Table("Footprint on the device-plugin path, with 8 cards and 8 NICs", rows)


def _start_each(ours, nvml, floor):
    for stage in (ours, nvml, floor):
        stage.stop_agent()
    times = []
    for stage, resource in ((ours, GAUDI), (nvml, shapes.NVIDIA)):
        times.append(stage.serve([resource, NIC]))
        stage.rest()
    return *times, floor.serve_floor()


def _idle_shares(stages):
    stages[-1].rest()
    before = {stage: stage.cpu_seconds() for stage in stages}
    time.sleep(IDLE_SECONDS)
    return [(stage.cpu_seconds() - before[stage]) / IDLE_SECONDS for stage in stages]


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

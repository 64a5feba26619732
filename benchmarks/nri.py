"""The NRI hooks, as a stand-in for the runtime sees them. Its own work on the replies is included."""

import contextlib
import time
from collections import defaultdict
from statistics import median

from benchmarks import shapes
from benchmarks.shapes import NVIDIA
from benchmarks.stage import agent
from benchmarks.table import Table, alone, growth
from device_plugin.simulate.runtime import Runtime, cpus_of
from tests.rig import eventually

CALLS = 30
DEADLINE = 2  # The runtime's, in seconds.
CONFIG = {"cpu": {"enabled": True, "source": "guaranteed-pods"}}


def run():
    with _node(250) as (usual, usual_times), _node(2500) as (large, large_times):
        for number in range(CALLS):
            _one_of_each(usual, usual_times, number)
            _one_of_each(large, large_times, number)
    rows = [growth(hook, median(large_times[hook]), median(own), "ms") for hook, own in usual_times.items()]
    slowest = (max(map(max, times.values())) for times in (large_times, usual_times))
    rows.append(alone("The slowest single call", next(slowest), "ms", at_most=DEADLINE, floor=next(slowest)))
    yield Table("NRI on 288 CPUs: 2,500 containers", rows, floor="At 250")


@contextlib.contextmanager
def _node(containers):
    """Yield a runtime whose containers were there before the agent, and the hooks' times so far."""
    with agent(shapes.plain(8, cores_per_node=72), [NVIDIA], CONFIG) as stage:
        runtime = _TimedRuntime(stage.paths)
        for number in range(containers):
            runtime.start_container(runtime.create_container(runtime.run_pod(f"old-{number}")))
        runtime.start()
        try:
            eventually(lambda: runtime.connections)
            stage.rest()
            yield runtime, defaultdict(list, {"Synchronize": [runtime.synchronize_seconds]})
        finally:
            runtime.stop()


class _TimedRuntime(Runtime):
    def _synchronize(self, connection):
        began = time.perf_counter()
        super()._synchronize(connection)
        self.synchronize_seconds = time.perf_counter() - began


def _one_of_each(runtime, times, number):
    def hook(name, call, *arguments, **options):
        began = time.perf_counter()
        answer = call(*arguments, **options)
        times[name].append(time.perf_counter() - began)
        return answer

    for cpus, what in ((0, "shared CPUs"), (4, "4 exclusive CPUs, so every other one is updated")):
        pod = hook("RunPodSandbox", runtime.run_pod, f"new-{number}-{cpus}", cpus=cpus, guaranteed=cpus > 0)
        container = hook(f"CreateContainer, {what}", runtime.create_container, pod, cpus=cpus)
        if cpus and len(cpus_of(container)) != cpus:
            raise SystemExit("The agent did not pin a container, so its hooks' times would mean nothing.")
        runtime.start_container(container)
        hook("StopContainer", runtime.stop_container, container)
        hook("StopPodSandbox and RemovePodSandbox", runtime.delete_pod, pod)
        # The next reply gives the freed CPUs back to the others. Keep that out of the timed hooks.
        runtime.stop_container(runtime.create_container(next(iter(runtime.pods.values())), "flush"))

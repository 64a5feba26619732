"""A plugin as a process of its own, beside the kubelet stand-in, and the ways to measure it."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import floor
from device_plugin.host.files import read_text
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2 as api
from tests.rig import Rig, eventually


class Stage(Rig):
    """`shape` writes the made-up host, and returns the mock NVML if it has one."""

    def __init__(self, shape=None, config=None):
        super().__init__(host=None, config=config)
        self.nvml = shape(self.sysfs) if shape else None
        self.process = None

    def serve(self, resources, *arguments):
        """Start the agent, and return the seconds until the kubelet has a list of each resource."""
        return self._start(lambda: self.spawn(*arguments), resources)

    def serve_floor(self):
        command = [sys.executable, "-P", floor.__file__, self.paths.device_plugin_dir]
        return self.serve_other(command, floor.RESOURCE)

    def serve_other(self, command, resource, env=None):
        def spawn():
            with self.log_file.open("ab") as log:
                process = subprocess.Popen(command, stdout=log, stderr=log, env=env or {})
            self._running.callback(process.wait)
            self._running.callback(process.kill)
            return process

        return self._start(spawn, [resource])

    def rest(self):
        """Wait until the process has finished whatever it does behind its answers."""

        def is_idle():
            before = self.cpu_seconds()
            time.sleep(0.1)
            return self.cpu_seconds() - before < 0.005

        eventually(is_idle)

    def cpu_seconds(self):
        """With its children. A process's CPU clock also counts the threads that have ended."""
        return sum(time.clock_gettime(_cpu_clock(pid)) for pid in self._family())

    def memory(self):
        """With its children, so the pages that they share count more than once."""
        pages = (int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in self._family())
        return sum(pages) * os.sysconf("SC_PAGE_SIZE")

    def count(self, what):
        """Count its `task`s or its `fd`s."""
        return len(os.listdir(f"/proc/{self.process.pid}/{what}"))

    def _family(self):
        pids = [self.process.pid]
        for thread in os.listdir(f"/proc/{self.process.pid}/task"):
            pids += map(int, (read_text(f"/proc/{self.process.pid}/task/{thread}/children") or "").split())
        return pids

    def _start(self, spawn, resources):
        kubelet = self.start_kubelet()
        began = time.perf_counter()
        self.process = spawn()
        try:
            kubelet.wait(lambda: all(map(kubelet.healthy, resources)))
        except TimeoutError as error:
            raise SystemExit(f"The plugin sent no list of {resources}. Its log:\n{self.log()}") from error
        return time.perf_counter() - began


@contextlib.contextmanager
def agent(shape, resources, config=None, arguments=()):
    with Stage(shape, config) as stage:
        stage.serve(resources, *arguments)
        stage.rest()
        yield stage


@contextlib.contextmanager
def empty_plugin():
    """Yield the floor's stub."""
    with Stage() as stage:
        stage.serve_floor()
        yield stage.kubelet.plugins[floor.RESOURCE]


def _cpu_clock(pid):
    """As clock_getcpuclockid(3) makes it, which Python does not wrap."""
    return ~pid << 3 | 2


def timed(call, *arguments, **options):
    began = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - began


def in_turns(calls, requests):
    """Send each request to each callee, so that all meet the same noise. Return each callee's times."""
    times = [[] for _ in calls]
    turn = list(zip(calls, times, strict=True))
    for request in requests:
        for call, own in turn:
            own.append(timed(call, request))
        turn.reverse()
    return times


def preference(free, size):
    request = api.PreferredAllocationRequest()
    request.container_requests.add(available_deviceIDs=free, allocation_size=size)
    return request


def allocation(ids):
    return api.AllocateRequest(container_requests=[api.ContainerAllocateRequest(devices_ids=ids)])


def pre_start(ids):
    return api.PreStartContainerRequest(devices_ids=ids)

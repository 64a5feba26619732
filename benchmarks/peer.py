"""NVIDIA's device plugin beside the agent, each on its own copy of one host with the mock NVML."""

import contextlib
import os
import random
import shlex
from statistics import median

import grpc

from benchmarks import shapes
from benchmarks.choice import new_requests
from benchmarks.quality import Pods, crossing
from benchmarks.shapes import NVIDIA
from benchmarks.stage import Stage, agent, empty_plugin, in_turns, preference, timed
from benchmarks.table import Row, Table, alone, show

CALL_SECONDS = 20  # It tries every way to partition the GPUs.

# It has the kubelet's folder and /sys built in, so it gets a mount namespace in which they are the stage's.
_IN_NAMESPACE = """
mount -t tmpfs none /var/lib && mkdir -p /var/lib/kubelet/device-plugins &&
mount --bind "$1" /var/lib/kubelet/device-plugins && mount --bind "$2/sys" /sys && shift 2 && exec "$@"
"""


def run(command):
    with _both(command, 8) as stages, empty_plugin() as floor:
        ids = sorted(stages[0].kubelet.healthy(NVIDIA))
        chance = random.Random(0)
        whole = [preference(chance.sample(ids, 8), 4) for _ in range(200)]
        ours, theirs, empty = map(median, in_turns([*_calls(stages), floor.GetPreferredAllocation], whole))
        rows = [
            _faster("4 of 8 GPUs, all free", ours, theirs, 3),
            _faster("The floor, for the same requests", empty, theirs),
            _faster(
                "4 of 8 GPUs, 5 to 8 free", *map(median, in_turns(_calls(stages), new_requests(ids, [4])))
            ),
        ]
        ours, theirs = (crossing(Pods(stage, ask=True), NVIDIA) for stage in stages)
        figure = "4-GPU pods across NUMA nodes, after four 1-GPU pods"
        placement = alone(figure, ours, "%", at_most=0, floor=theirs)
    with _both(command, 16) as stages:
        request = preference(stages[0].kubelet.healthy(NVIDIA), 4)
        our_call, their_call = _calls(stages)
        ours = median(timed(our_call, request) for _ in range(50))
        try:
            theirs, bound = timed(their_call, request, timeout=CALL_SECONDS), ""
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
            theirs, bound = CALL_SECONDS, "over "
        rows.append(_faster("4 of 16 GPUs, all free", ours, theirs, 1000, bound))
    yield Table("GetPreferredAllocation beside NVIDIA's plugin", [*rows, placement], floor="NVIDIA's")


@contextlib.contextmanager
def _both(command, cards):
    shape = shapes.switch_fabric(cards)
    with agent(shape, [NVIDIA]) as ours, Stage(shape) as theirs:
        paths = theirs.paths
        unshare = ["unshare", "--map-root-user", "--mount", "--propagation", "private"]
        shell = ["sh", "-c", _IN_NAMESPACE, "sh", paths.device_plugin_dir, paths.host_root]
        env = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": theirs.nvml.folder,
            "CONTAINER_DRIVER_ROOT": paths.host_root,
        }
        theirs.serve_other([*unshare, *shell, *shlex.split(command)], NVIDIA, env)
        yield ours, theirs


def _calls(stages):
    return [stage.kubelet.plugins[NVIDIA].GetPreferredAllocation for stage in stages]


def _faster(figure, ours, theirs, at_least=None, bound=""):
    target, met = ("", None) if at_least is None else (f"at least {at_least:,}x", theirs / ours >= at_least)
    ratio = f"{bound}{show(theirs / ours, 'x')} faster"
    return Row(figure, show(ours, "ms"), bound + show(theirs, "ms"), ratio, target, met)

"""The commands, from the start of their process to its end."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import msgspec

from benchmarks import shapes
from benchmarks.shapes import NVIDIA
from benchmarks.stage import agent
from benchmarks.table import Table, alone
from tests.rig import NIC

COMMAND = Path(sys.executable).with_name("numa-device-plugin")
RUNS = 5


def run():
    rows = [_row("Python alone", partial(_once, [sys.executable, "-c", ""]))]
    rows += [_row(f"`{flag}`", partial(_once, [COMMAND, flag]), 0.15) for flag in ("--help", "--version")]
    with agent(shapes.plain(64), [NVIDIA, NIC]) as stage:
        for number in range(16):
            stage.kubelet.admit(f"pod-{number}", {NVIDIA: 2, NIC: 2})
        rows += [_row(name, once, 0.5 if "topology" in name else None) for name, once in host_commands(stage)]
    yield Table("Commands, on a host with 64 cards and 64 NICs", rows)


def host_commands(stage, only=None, wants=()):
    """Yield the name of each command that reads the host or asks the agent, and a function that times it."""
    paths = msgspec.structs.asdict(stage.paths) | {"config": stage.config_file}
    env = {f"NUMA_DEVICE_PLUGIN_{name.upper()}": path for name, path in paths.items()}
    commands = {
        "topology": [],
        "topology -o json": [],
        "topology -o svg": [],
        "plan": [f"{NVIDIA}=4", f"{NIC}=4", *wants],
        "status": [],
        "doctor": [],
        "capture": ["--output", stage.folder / "capture.tar.gz"],
    }
    for name in only or commands:
        yield f"`{name}`", partial(_once, [COMMAND, *name.split(), *commands[name]], env)


def _row(figure, once, at_most=None):
    return alone(figure, median(once() for _ in range(RUNS)), "ms", at_most=at_most)


def _once(command, env=None):
    began = time.perf_counter()
    done = subprocess.run(command, env=env or {}, capture_output=True, text=True)
    # `doctor` finds faults in a made-up node, and says so on stdout and with its exit status.
    if done.returncode and (done.stderr or "doctor" not in command):
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return time.perf_counter() - began

"""The commands, from the start of their process to its end."""

import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks import shapes
from benchmarks.shapes import NVIDIA
from benchmarks.stage import agent, timed
from benchmarks.table import Table, alone
from tests.rig import NIC

COMMAND = Path(sys.executable).with_name("numa-device-plugin")
RUNS = 5


def run():
    rows = [alone("Python alone", _time([sys.executable, "-c", ""], RUNS), "ms")]
    rows += [alone(f"`{f}`", _time([COMMAND, f], RUNS), "ms", at_most=0.15) for f in ("--help", "--version")]
    with agent(shapes.plain(64), [NVIDIA, NIC]) as stage:
        for number in range(16):
            stage.kubelet.admit(f"pod-{number}", {NVIDIA: 2, NIC: 2})
        for figure, seconds in host_commands(stage, RUNS):
            rows.append(alone(figure, seconds, "ms", at_most=0.5 if "topology" in figure else None))
    yield Table("Commands, on a host with 64 cards and 64 NICs", rows)


def host_commands(stage, runs, only=None, wants=()):
    """Yield the name and the time of each command that reads the host or asks the running agent."""
    env = {option: value for option, _, value in (flag.partition("=") for flag in stage.command()[4:])}
    env = {f"NUMA_DEVICE_PLUGIN{option[1:].replace('-', '_').upper()}": path for option, path in env.items()}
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
        yield f"`{name}`", _time([COMMAND, *name.split(), *commands[name]], runs, env)


def _time(command, runs, env=None):
    def once():
        done = subprocess.run(command, env=env or {}, capture_output=True, text=True)
        # `doctor` finds faults in a made-up node, and says so on stdout and with its exit status.
        if done.returncode and (done.stderr or "doctor" not in command):
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")

    return median(timed(once) for _ in range(runs))

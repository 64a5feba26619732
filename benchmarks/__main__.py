"""Runs the sections, and prints their tables as Markdown."""

import compileall
import importlib
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import click

import device_plugin

SECTIONS = (
    "choice",
    "grants",
    "growth",
    "peer",
    "quality",
    "health",
    "footprint",
    "endurance",
    "commands",
    "dra",
    "nri",
)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option("--peer", metavar="COMMAND", help="Start NVIDIA's device plugin, to compare with it.")
def main(sections, peer):
    """Measure the agent: the sections that are named, or all of them."""
    if "peer" in sections and not peer:
        raise click.UsageError("the section `peer` has nothing to run. Pass --peer COMMAND.")
    compileall.compile_dir(Path(device_plugin.__file__).parent, quiet=1)  # As an installed package is.
    click.echo(_machine())
    missed = 0
    for name in sections or [name for name in SECTIONS if peer or name != "peer"]:
        section = importlib.import_module(f"benchmarks.{name}")
        for table in section.run(peer) if name == "peer" else section.run():
            click.echo(f"\n{table}")
            missed += sum(row.met is False for row in table.rows)
    click.echo(f"\nTargets missed: {missed}.")


def _machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} CPUs, "
        f"load {os.getloadavg()[0]:.1f}; Python {platform.python_version()}, grpcio {version('grpcio')}."
    )


main()

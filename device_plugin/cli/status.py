"""`status`: each device's health and holder, and whether each container is aligned."""

from collections.abc import Iterator
from pathlib import Path

import click

from device_plugin.cli import options
from device_plugin.cli.render import text
from device_plugin.model.paths import Paths
from device_plugin.model.report import ContainerReport, Holder, PodName, Report
from device_plugin.status.client import ask

_ALIGNED = {True: "yes", False: "NO", None: "unknown"}


@click.command("status")
@options.text_or_json
@options.kubelet_dir
def command(output: str, kubelet_dir: Path) -> None:
    """Show each device's health and holder, and whether each container is aligned.

    It asks the running agent, so run it in the agent's pod with `kubectl exec`, or on the node as root.
    """
    report = ask(Paths(kubelet_dir=kubelet_dir))
    if output == "json":
        text.print_json(report)
    else:
        text.print_lines(
            [*_devices(report), *_containers(report), *_cpus(report), *text.notices(report.notices)]
        )


def _devices(report: Report) -> Iterator[str]:
    if not report.devices:
        yield text.NO_DEVICES
        return
    rows, notes = [["DEVICE", "RESOURCE", "NUMA", "STATE", "HELD BY"]], [""]
    for device in sorted(report.devices, key=lambda device: (device.resource is None, device.resource)):
        first, *others = map(_holder, device.holders) if device.holders else ["-"]
        node = "-" if device.numa_node is None else str(device.numa_node)
        rows += [[device.key, device.resource or "-", node, device.state, first]]
        rows += [["", "", "", "", other] for other in others]
        notes += [""] * len(others) + [device.reason or ""]
    for line, note in zip(text.table(rows), notes, strict=True):
        yield line
        yield from text.wrapped(note, "  ")


def _containers(report: Report) -> Iterator[str]:
    if not report.containers:
        return
    rows = [["CONTAINER", "CARDS", "NICS", "CPUS", "ALIGNED"], *map(_container_row, report.containers)]
    heading, *lines = text.table(rows)
    yield from ("", heading)
    for line, container in zip(lines, report.containers, strict=True):
        yield line
        for problem in container.problems:
            yield from text.wrapped(problem, "  ")
        if container.aligned is None:
            yield "  the firmware names no NUMA node for its devices"


def _container_row(each: ContainerReport) -> list[str]:
    counts = str(len(each.cards)), str(len(each.nics))
    return [_name(each.pod, each.container), *counts, each.cpus or "shared", _ALIGNED[each.aligned]]


def _cpus(report: Report) -> Iterator[str]:
    cpus = report.cpus
    if cpus.enabled or cpus.exclusive:
        yield ""
        yield from text.wrapped(
            f"CPUs: exclusive {cpus.exclusive or 'none'}; shared {cpus.shared}; reserved {cpus.reserved}"
        )


def _holder(holder: Holder) -> str:
    way = f"{holder.api}, claim {holder.claim}" if holder.claim else holder.api
    return f"{_name(holder.pod, holder.container) if holder.pod else 'a pod being admitted'} ({way})"


def _name(pod: PodName, container: str | None) -> str:
    return f"{pod}/{container}" if container else str(pod)

"""`plan`: what a container would get, and why."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

import click
import msgspec

from device_plugin.cli import options
from device_plugin.cli.hostview import load
from device_plugin.cli.render import text
from device_plugin.config.reader import did_you_mean
from device_plugin.config.schema import Address, normal_address
from device_plugin.model.errors import UserError
from device_plugin.model.inventory import Inventory
from device_plugin.node.cpus import reserved_cpus
from device_plugin.placement.admission import Policy, Rejection
from device_plugin.placement.plan import Plan, Request, plan
from device_plugin.placement.reasons import name_nodes


@click.command()
@click.argument("requests", nargs=-1, required=True, metavar="RESOURCE=N...")
@click.option(
    "--in-use",
    multiple=True,
    metavar="ID_OR_ADDRESS,...",
    help="Devices that other containers hold. An address stands for the whole card.",
)
@click.option(
    "--policy",
    type=click.Choice(get_args(Policy)),
    default="none",
    show_default=True,
    help="The kubelet's topologyManagerPolicy.",
)
@click.option(
    "--cpu-manager",
    type=click.Choice(["none", "static"]),
    default="none",
    show_default=True,
    help="The kubelet's cpuManagerPolicy.",
)
@options.text_or_json
@options.host_root
@options.config
def command(
    requests: tuple[str, ...],
    in_use: tuple[str, ...],
    policy: Policy,
    cpu_manager: str,
    output: str,
    host_root: Path,
    config_file: Path | None,
) -> None:
    """Show what a container would get, and why.

    It reads the host and not the running agent, so every device counts as healthy, and as free unless it is
    cordoned or named in --in-use.

    \b
    Example: plan habana.ai/gaudi=4 rdma/nic=4 cpu=8
    """
    counts = _parse_counts(requests)
    cpus = counts.pop("cpu", 0)
    config, inventory = load(host_root, config_file)
    _check_resources(counts, inventory)
    request = Request(
        devices=counts,
        cpus=cpus,
        in_use=_ids_in_use(in_use, inventory),
        reserved_cpus=reserved_cpus(inventory, config),
        static_cpus=cpu_manager == "static",
        policy=policy,
        strategy=config.placement,
    )
    result = plan(inventory, request)
    if isinstance(result, Rejection):
        raise UserError(f"{result.cause}. {result.fix}.")
    if result.cpu and not request.static_cpus and not config.cpu.enabled:
        result.cpu.why.append("The container gets them only if the config has cpu.enabled: true.")
    if output == "json":
        text.print_json(result)
    else:
        text.print_lines(_lines(result))


def _parse_counts(requests: Sequence[str]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for request in requests:
        match = re.fullmatch(r"([^=]+)=([0-9]{1,9})", request)
        if not match:
            raise UserError(
                f"{request[:80]!r} is not a request. Write RESOURCE=N with a whole number, "
                "such as nvidia.com/gpu=2 or cpu=8."
            )
        if match[1] in counts:
            raise UserError(f"{match[1][:80]!r} is asked for twice. Give it once, with the total.")
        counts[match[1]] = int(match[2])
    return counts


def _check_resources(counts: dict[str, int], inventory: Inventory) -> None:
    known = sorted({offer.resource for offer in inventory.offers} | {"cpu"})
    for resource in counts:
        if resource not in known:
            short = [name for name in known if name.endswith(f"/{resource}")]
            nearest = did_you_mean(short[0] if short else resource, known)
            advice = f"It has {', '.join(known)}; `topology` says why a device is not offered."
            raise UserError(
                f"this host does not offer {resource[:80]!r}. {nearest} {advice}".replace("  ", " ")
            )


def _ids_in_use(lists: Sequence[str], inventory: Inventory) -> frozenset[str]:
    named: dict[str, list[str]] = {device.address: [] for device in inventory.devices}
    for offer in inventory.offers:
        for name in {offer.device.address, offer.device.id}:
            named.setdefault(name, []).extend(offer.ids)
        for id_ in offer.ids:
            named.setdefault(id_, [id_])
    ids: set[str] = set()
    for name in filter(None, (name.strip() for names in lists for name in names.split(","))):
        try:
            ids.update(named[name if name in named else normal_address(msgspec.convert(name, Address))])
        except (KeyError, msgspec.ValidationError):
            raise UserError(
                f"--in-use names {name[:80]!r}, which is no device of this host. "
                "Give IDs or PCI addresses as `topology` shows them."
            ) from None
    return frozenset(ids)


def _lines(result: Plan) -> Iterator[str]:
    if result.kubelet_numa_nodes:
        yield f"Under {result.policy}, the kubelet picks {name_nodes(result.kubelet_numa_nodes)} first."
        yield ""
    for each in result.resources:
        yield f"{each.resource}={len(each.devices)}"
        for device in each.devices:
            node = "no NUMA node" if device.numa_node is None else f"NUMA node {device.numa_node}"
            yield f"  {device.address}  {node}" + ("" if device.id == device.address else f"  {device.id}")
        yield from (f"  - {line}" for line in each.why)
        yield ""
    if result.cpu:
        yield f"cpu={result.cpu.count}"
        if result.cpu.cpus:
            yield f"  CPUs {result.cpu.cpus}"
        yield from (f"  - {line}" for line in result.cpu.why)
        yield ""
    yield from (f"{name}={value}" for name, value in result.env.items())

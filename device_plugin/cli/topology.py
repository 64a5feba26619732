"""`topology`: the host's NUMA nodes, accelerators and NICs."""

import contextlib
from pathlib import Path

import click

from device_plugin.cli import hostview, options
from device_plugin.cli.render import layout, text
from device_plugin.cli.render.matrix import matrix
from device_plugin.cli.render.svg import svg
from device_plugin.cli.render.tree import tree
from device_plugin.model.errors import UserError
from device_plugin.model.paths import Paths
from device_plugin.model.report import Report


@click.command("topology")
@click.option(
    "-o",
    "--output",
    type=click.Choice(["tree", "matrix", "json", "svg"]),
    default="tree",
    show_default=True,
    help="The picture also shows holders, where an agent serves this host.",
)
@options.host_root
@options.config
@options.kubelet_dir
def command(output: str, host_root: Path, config_file: Path | None, kubelet_dir: Path) -> None:
    """Show the host's NUMA nodes, accelerators and NICs, offered or not."""
    _, inventory = hostview.load(host_root, config_file)
    host = layout.topology(inventory)
    if output == "json":
        text.print_json(host)
    elif output == "svg":
        click.echo(svg(host, _report_on(Paths(host_root=host_root, kubelet_dir=kubelet_dir))))
    else:
        text.print_lines(tree(host) if output == "tree" else matrix(host))


def _report_on(paths: Paths) -> Report | None:
    """Another host's agent would put its holders on cards that only have the same addresses."""
    from device_plugin.node.reporting import host_identity
    from device_plugin.status.client import ask

    with contextlib.suppress(UserError):
        report = ask(paths)
        if report.host_identity and report.host_identity == host_identity(paths):
            return report
    return None

"""The `serve` command."""

import os
from pathlib import Path

import click

from device_plugin.cli import logs, options
from device_plugin.model.paths import Paths


@click.command("serve")
@options.config
@options.host_root
@options.kubelet_dir
@options.device_plugin_dir
@options.cdi_dir
@options.nri_socket
@options.device_info_dir
@options.node_name
@options.kubeconfig
@options.option("--simulate", metavar="HOST", help="Serve a made-up host, such as `reference`.")
@options.option("--http-address", metavar="[HOST]:PORT", help="Serve /metrics, /healthz and /readyz there.")
@options.option(
    "--label-node", is_flag=True, help="Label the Node with its devices; needs the right to patch it."
)
@options.log_format
def command(
    config_file: Path | None,
    node_name: str | None,
    kubeconfig: Path | None,
    simulate: str | None,
    http_address: str | None,
    label_node: bool,
    log_format: str,
    **paths: Path,
) -> None:
    """Run the node agent."""
    logs.set_up(log_format)
    stop = logs.stop_on_signal()

    from device_plugin import agent
    from device_plugin.cli import hostview

    where = {name: path.absolute() for name, path in paths.items()}
    with hostview.opened(where.pop("host_root"), must_exist=not simulate) as root:
        chosen = agent.Options(
            paths=Paths(host_root=root, **where),
            config_file=config_file,
            node_name=node_name,
            kubeconfig=kubeconfig,
            in_cluster=True,
            simulate=simulate,
            http_address=http_address,
            label_node=label_node,
        )
        agent.run(chosen, stop)
    # Python would wait for calls that are stuck, which could then write over the next agent's files.
    os._exit(0)

"""`controller`: publishes the pools of IMEX channels."""

from pathlib import Path

import click

from device_plugin.cli import logs, options
from device_plugin.host.kubelet import is_in_pod
from device_plugin.model.errors import UserError


@click.command()
@options.kubeconfig
@options.option(
    "--owner", metavar="CLUSTERROLE", help="A ClusterRole that owns the slices, so that they go when it does."
)
@options.log_format
def command(kubeconfig: Path | None, owner: str | None, log_format: str) -> None:
    """Publish one pool of IMEX channels for each NVLink domain. Run one in the cluster."""
    if kubeconfig is None and not is_in_pod():
        raise UserError("the controller needs the API server. Run it in a pod, or pass --kubeconfig.")
    logs.set_up(log_format)
    stop = logs.stop_on_signal()

    from device_plugin.cluster.client import connect
    from device_plugin.dra.imex import Controller

    controller = Controller(connect(kubeconfig), owner or None)
    controller.start()
    stop.wait()
    controller.stop()

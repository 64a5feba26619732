"""Options that several commands share. Each is also a variable, so that `kubectl exec` needs no flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from device_plugin.model.paths import Paths

F = TypeVar("F", bound=Callable[..., Any])
_DEFAULT = Paths()


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    variable = "NUMA_DEVICE_PLUGIN_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_default=True, **settings)


def _path(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    return option(flag, *names, type=click.Path(path_type=Path, readable=False), **settings)


config = _path("--config", "config_file", metavar="FILE", help="The config, as YAML or JSON.")
host_root = _path(
    "--host-root",
    metavar="DIR",
    default=_DEFAULT.host_root,
    help="The folder that holds the host's sys, proc and dev, or an archive from `capture`.",
)
kubelet_dir = _path(
    "--kubelet-dir", metavar="DIR", default=_DEFAULT.kubelet_dir, help="The kubelet's --root-dir."
)
device_plugin_dir = _path(
    "--device-plugin-dir",
    metavar="DIR",
    default=_DEFAULT.device_plugin_dir,
    help="The folder of kubelet.sock; the kubelet's --root-dir does not move it.",
)
cdi_dir = _path("--cdi-dir", metavar="DIR", default=_DEFAULT.cdi_dir, help="Where CDI specs are written.")
nri_socket = _path("--nri-socket", default=_DEFAULT.nri_socket, help="The runtime's NRI socket.")
device_info_dir = _path(
    "--device-info-dir",
    metavar="DIR",
    default=_DEFAULT.device_info_dir,
    help="Where Multus reads device files.",
)
node_name = option("--node-name", metavar="NAME", help="This node's name.  [default: the host name]")
kubeconfig = _path(
    "--kubeconfig", metavar="FILE", help="How to reach the API server.  [default: the pod's service account]"
)
log_format = option(
    "--log-format", type=click.Choice(["text", "json"]), default="text", help="The form of the log."
)
text_or_json = click.option(
    "-o", "--output", type=click.Choice(["text", "json"]), default="text", show_default=True
)

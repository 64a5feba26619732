"""One look at a host, live or captured, for the commands that need no agent."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from device_plugin.config.schema import Config
from device_plugin.host.nvidia.driver import read_once
from device_plugin.host.scan import read_host
from device_plugin.model.errors import UserError
from device_plugin.model.inventory import Inventory
from device_plugin.model.nvidia import NvidiaReport
from device_plugin.model.paths import Paths
from device_plugin.node.config_file import ConfigFile
from device_plugin.node.inventory import inventory


@contextlib.contextmanager
def opened(host_root: Path, *, must_exist: bool = True) -> Iterator[Path]:
    """Yield a folder, unpacking an archive for as long as it is needed."""
    if host_root.is_file():
        import tempfile

        from device_plugin.host.archive import unpack

        with tempfile.TemporaryDirectory() as folder:
            yield unpack(host_root, Path(folder))
    elif must_exist and not host_root.is_dir():
        raise UserError(
            f"--host-root {host_root} does not exist. Pass a folder with sys/ in it, or a capture."
        )
    else:
        yield host_root


def nvidia_report(host_root: Path, opened_root: Path, config: Config, cdi_dir: Path) -> NvidiaReport:
    """A capture has no driver to ask, and code from a stranger's archive must never be loaded."""
    if host_root.is_file():
        from device_plugin.host.archive import saved_nvidia

        return saved_nvidia(opened_root)
    return read_once(opened_root, config, cdi_dir)


def load(host_root: Path, config_file: Path | None) -> tuple[Config, Inventory]:
    config = ConfigFile(config_file).current
    with opened(host_root) as root:
        nvidia = nvidia_report(host_root, root, config, Paths().cdi_dir)
        return config, inventory(read_host(root, config, nvidia=nvidia), config)

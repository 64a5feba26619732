"""Where the agent reads and writes."""

from pathlib import Path

import msgspec

DRIVER = "dra.numa"


class Paths(msgspec.Struct, frozen=True, kw_only=True):
    """Each path is independent of the others."""

    host_root: Path = Path("/")
    kubelet_dir: Path = Path("/var/lib/kubelet")
    device_plugin_dir: Path = Path("/var/lib/kubelet/device-plugins")  # The kubelet's --root-dir leaves it.
    cdi_dir: Path = Path("/var/run/cdi")
    nri_socket: Path = Path("/var/run/nri/nri.sock")
    device_info_dir: Path = Path("/var/run/k8s.cni.cncf.io/devinfo/dp")  # Where Multus looks.

    @property
    def state_dir(self) -> Path:
        return self.kubelet_dir / "plugins" / DRIVER

    @property
    def status_socket(self) -> Path:
        return self.state_dir / "status.sock"

    @property
    def simulated_root(self) -> Path:
        """Where `--simulate` writes its made-up host."""
        return self.state_dir / "simulated"

    @property
    def registry_dir(self) -> Path:
        return self.kubelet_dir / "plugins_registry"

    @property
    def kubelet_socket(self) -> Path:
        return self.device_plugin_dir / "kubelet.sock"

    @property
    def checkpoint(self) -> Path:
        return self.device_plugin_dir / "kubelet_internal_checkpoint"

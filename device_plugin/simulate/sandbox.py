"""The real agent, in this process, beside the kubelet stand-in."""

import threading
from pathlib import Path

from device_plugin import agent
from device_plugin.model.paths import Paths


def paths_in(folder: Path) -> Paths:
    """Keep every path inside one folder, so that nothing of this machine is touched."""
    return Paths(
        host_root=folder / "host",
        kubelet_dir=folder / "k",
        device_plugin_dir=folder / "dp",
        cdi_dir=folder / "cdi",
        nri_socket=folder / "nri.sock",
        device_info_dir=folder / "devinfo",
    )


class AgentThread:
    def __init__(self, options: agent.Options) -> None:
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=agent.run, args=(options, self._stop), name="agent", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

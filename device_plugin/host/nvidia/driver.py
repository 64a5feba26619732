"""The agent's view of NVIDIA's driver stack."""

from collections.abc import Callable, Mapping
from pathlib import Path

from device_plugin.config.schema import Config
from device_plugin.model.nvidia import NvidiaReport


class NvidiaDriver:
    def __init__(self, root: Path, cdi_dir: Path, on_change: Callable[[], None]) -> None:
        self._report = NvidiaReport()

    @property
    def report(self) -> NvidiaReport:
        return self._report

    def update(self, config: Config, *, wanted: bool, node_labels: Mapping[str, str]) -> None:
        """Say what is wanted now. Never blocks."""

    def recall(self, memory: Mapping[str, int | str]) -> None:
        """Take a device's saved health memory, so that NVML lets go of a card that still awaits its reset."""

    def settle(self, timeout: float) -> None:
        """Wait until the first attempt to load NVML has succeeded or failed."""

    def close(self) -> None:
        """End the children."""


def read_once(root: Path, config: Config, cdi_dir: Path) -> NvidiaReport:
    return NvidiaReport()

"""The agent's view of NVIDIA's driver stack. On a host without NVIDIA GPUs it starts and imports nothing."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from device_plugin.config.schema import Config
from device_plugin.host.files import list_names
from device_plugin.host.nvidia import procfs, xids
from device_plugin.model.nvidia import NvidiaReport, Xid

if TYPE_CHECKING:
    from device_plugin.host.nvidia.supervisor import Supervisor

READ_ONCE_SECONDS = 20.0  # Enough for the driver to set up eight idle cards; a person is waiting.
_CLOSE_SECONDS = 2.0  # The thread only has to kill its children.
_DEPLOY_LABELS = "nvidia.com/gpu.deploy."
_PAUSES = ("paused-for-driver-upgrade", "paused-for-mig-change")
_NOTHING = NvidiaReport()


class NvidiaDriver:
    """`report` may be read from any thread; the rest is for one. `on_change` is called from another."""

    def __init__(
        self, root: Path, cdi_dir: Path, on_change: Callable[[], None], *, write: bool = True
    ) -> None:
        self._root = root
        self._cdi_dir = cdi_dir
        self._on_change = on_change
        self._write = write
        self._supervisor: Supervisor | None = None
        self._recalled: list[Xid] = []

    @property
    def report(self) -> NvidiaReport:
        supervisor = self._supervisor
        return supervisor.report if supervisor else _NOTHING

    def update(self, config: Config, *, wanted: bool, node_labels: Mapping[str, str]) -> None:
        """Say what is wanted now. Never blocks."""
        if not wanted:
            had_news = self.report != _NOTHING
            self._stop()
            if had_news:
                self._on_change()
            return
        from device_plugin.host.nvidia.supervisor import Supervisor, Wish

        wish = Wish(config.nvidia, _pausing_label(node_labels))
        if self._supervisor is None:
            self._supervisor = Supervisor(self._root, self._cdi_dir, wish, self._on_change, write=self._write)
            self._supervisor.start()
        elif self._supervisor.wish != wish:
            self._supervisor.wish = wish
            self._supervisor.wake()
        while self._recalled:
            self._supervisor.recalled.put(self._recalled.pop())

    def recall(self, memory: Mapping[str, int | str]) -> None:
        """Take a device's saved health memory, so that NVML lets go of a card that still awaits its reset."""
        self._recalled += xids.from_memory(memory)

    def settle(self, timeout: float) -> bool:
        """After `update`, wait until NVML has spoken of every card or has failed, and CDI names are known.

        Return False if the time ran out.
        """
        return self._supervisor is None or self._supervisor.settled.wait(timeout)

    def close(self) -> None:
        if supervisor := self._stop():
            supervisor.join(_CLOSE_SECONDS)

    def _stop(self) -> "Supervisor | None":
        supervisor, self._supervisor = self._supervisor, None
        if supervisor:
            supervisor.wish = None
            supervisor.wake()
        return supervisor


def read_once(root: Path, config: Config, cdi_dir: Path) -> NvidiaReport:
    """Take one look, and write nothing."""
    addresses = list_names(root / procfs.GPUS)
    if "nvidia" in config.ignore_families or not (addresses or config.nvidia.imex):
        return _NOTHING
    driver = NvidiaDriver(root, cdi_dir, lambda: None, write=False)
    try:
        driver.update(config, wanted=True, node_labels={})
        is_whole = driver.settle(READ_ONCE_SECONDS)
        report = driver.report
    finally:
        driver.close()
    if is_whole:
        return report
    silent = ", ".join(address for address in addresses if address not in report.checkups)
    notice = f"NVML did not answer for {silent} in {READ_ONCE_SECONDS:.0f} s. Check the kernel's log."
    return replace(report, notices=(*report.notices, notice))


def _pausing_label(labels: Mapping[str, str]) -> str | None:
    deploying = (name for name in labels if name.startswith(_DEPLOY_LABELS))
    return min((name for name in deploying if any(pause in labels[name] for pause in _PAUSES)), default=None)

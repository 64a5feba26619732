"""The loop that keeps the node's config, inventory and health in step with the host."""

import threading
import time

from device_plugin.config.schema import Config
from device_plugin.host import files, kubelet
from device_plugin.host.nvidia.driver import NvidiaDriver
from device_plugin.model.errors import UserError
from device_plugin.model.host import Host
from device_plugin.model.inventory import Inventory
from device_plugin.node import journal
from device_plugin.node.checkup import Checkup
from device_plugin.node.config_file import ConfigFile
from device_plugin.node.loop import Loop
from device_plugin.node.node import Node
from device_plugin.node.snapshot import Snapshot
from device_plugin.node.state import State
from device_plugin.node.survey import Survey

PERIOD = 0.9  # A fault must reach the kubelet within 2 s, and a dead link first gets a second's grace.
GRACE_PERIOD = 0.25  # While a fault may still be routine, so that its verdict comes as the grace ends.
RESCAN_SECONDS = 10  # For the changes that the fingerprint misses.
NVML_SECONDS = 10  # The first list waits for NVML, which takes seconds on eight cold GPUs.
SCAN_WAIT = 20  # Inside the kubelet's 30 s for PreStartContainer.
STUCK_SECONDS = 120


class Scanner:
    def __init__(self, node: Node, config_file: ConfigFile, saved: State, *, simulated: bool = False) -> None:
        self._node = node
        self._config_file = config_file
        self._config = config_file.current
        self._boot_id = saved.boot_id
        self._loop = Loop("scanner", self._step, PERIOD)
        self._survey = Survey(node.paths.host_root, saved.devices, simulated)
        self._checkup = Checkup(saved.memories)
        self._nvidia = NvidiaDriver(node.paths.host_root, node.paths.cdi_dir, self._loop.wake.set)
        for memory in saved.memories.values():
            self._nvidia.recall(memory)
        self._host = Host(root=node.paths.host_root)
        self._inventory = Inventory()
        self._scanned: tuple[object, float] = (None, 0)  # The last scan's inputs, and its time.
        self._nvidia_wanted = False
        self._kubelet_run: object = None
        self._waiting: list[threading.Event] = []
        self._logged: Snapshot | None = None

    def start(self) -> None:
        """Return with the node complete, so that the first list is. Raise UserError for a bad config."""
        self._scan(self._config)
        if self._nvidia_wanted:
            self._nvidia.settle(NVML_SECONDS)
        self._look()
        self._node.refresh()
        self._loop.start()

    def stop(self) -> None:
        self._loop.stop()
        self._save()
        self._nvidia.close()

    def is_alive(self) -> bool:
        return time.monotonic() - self._loop.last_step < STUCK_SECONDS

    def scan_now(self) -> bool:
        """Wait for a scan that starts after this call. Return False if none ends in time."""
        done = threading.Event()
        self._waiting.append(done)
        self._loop.wake.set()
        return done.wait(SCAN_WAIT)

    def _step(self) -> None:
        self._look()
        self._save()

    def _save(self) -> None:
        remembered, memories = self._survey.remembered, self._checkup.memories
        self._node.save(State(boot_id=self._boot_id, devices=remembered, memories=memories))

    def _look(self) -> None:
        waiting = self._waiting[:]
        self._follow_host(force=bool(waiting))
        self._update_nvidia()
        suspects = self._checkup.suspects
        held = {hold.key for hold in self._node.snapshot().holds}
        faults = self._checkup.run(self._host, self._inventory, held, time.monotonic())
        self._node.set_host(self._config, self._inventory, faults)
        self._loop.period = GRACE_PERIOD if self._checkup.suspects - faults.keys() else PERIOD
        del self._waiting[: len(waiting)]
        for done in waiting:
            done.set()
        if suspects != self._checkup.suspects:  # A reload of the driver looks like a fault at first.
            self._scanned = (None, 0)
            self._loop.wake.set()
        self._follow_kubelet()
        snapshot = self._node.snapshot()
        journal.log_changes(self._logged, snapshot)
        self._logged = snapshot

    def _follow_host(self, force: bool) -> None:
        problem = None
        try:
            if (edited := self._config_file.reread()) != self._config:
                self._scan(edited)
                force = False
        except UserError as error:
            problem = f"Keeping the last good config: {error}"
        self._node.set_notice("config", problem)
        inputs, when = self._scanned
        if force or inputs != self._inputs() or time.monotonic() - when > RESCAN_SECONDS:
            try:
                self._scan(self._config)
                self._node.set_notice("scan", None)
            except UserError as error:
                self._node.set_notice("scan", f"Keeping the last good scan: {error}")

    def _inputs(self) -> object:
        return self._survey.fingerprint(), self._nvidia.report, self._node.snapshot().node_object.addresses

    def _scan(self, config: Config) -> None:
        inputs = self._inputs()
        addresses = self._node.snapshot().node_object.addresses
        remembered, was_wanted = self._survey.remembered, self._nvidia_wanted
        self._host, self._inventory = self._survey.scan(config, addresses, self._nvidia.report)
        self._config, self._scanned = config, (inputs, time.monotonic())
        self._nvidia_wanted = "nvidia" not in config.ignore_families and any(
            device.family == "nvidia" for device in self._inventory.devices
        )
        if self._nvidia_wanted and not was_wanted:  # That scan took the GPUs for ready, with nobody to ask.
            self._update_nvidia()
            self._survey.remembered = remembered
            self._scan(config)

    def _update_nvidia(self) -> None:
        labels = self._node.snapshot().node_object.labels
        self._nvidia.update(self._config, wanted=self._nvidia_wanted, node_labels=labels)

    def _follow_kubelet(self) -> None:
        """Its settings change only with a restart, and matter only to CPUs and to spreading."""
        if not self._config.cpu.enabled and self._config.placement != "spread":
            return
        paths = self._node.paths
        marks = paths.kubelet_socket, paths.kubelet_dir / "cpu_manager_state"
        if (run := [files.stamp(path) for path in marks]) != self._kubelet_run:
            self._kubelet_run = run
            self._node.set_kubelet(
                kubelet.read_settings(paths), kubelet.cpu_manager_policy(paths) == "static"
            )

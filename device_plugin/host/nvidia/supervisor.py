"""The thread that follows the driver, runs NVML when it may, and publishes the report."""

import contextlib
import logging
import os
import queue
import select
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from device_plugin.config.schema import Nvidia
from device_plugin.host.files import list_names, stamp
from device_plugin.host.nvidia import notices, procfs, xids
from device_plugin.host.nvidia.cdi_names import CdiNames, Question
from device_plugin.host.nvidia.children import Children
from device_plugin.host.nvidia.findings import Findings
from device_plugin.host.nvidia.kernel_log import KernelLog
from device_plugin.host.nvidia.library import Library, find_library, why_missing
from device_plugin.host.nvidia.specs import Need
from device_plugin.model.nvidia import NvidiaReport, Xid

TICK_SECONDS = 1.0  # procfs has no change events.
LIBRARY_TICKS = 5  # Looking for the library costs more than all the rest of a tick.
PATIENCE_SECONDS = 3.0  # How long the CDI search waits for NVML's first word on every card.

log = logging.getLogger(__name__)


class Wish(msgspec.Struct, frozen=True):
    config: Nvidia
    paused_by: str | None = None  # A node label.


class Supervisor(threading.Thread):
    def __init__(
        self, root: Path, cdi_dir: Path, wish: Wish, on_change: Callable[[], None], *, write: bool
    ) -> None:
        super().__init__(name="nvidia", daemon=True)
        self.wish: Wish | None = wish  # None ends the thread. Call `wake` after a change.
        self.recalled: queue.SimpleQueue[Xid] = queue.SimpleQueue()
        self.report = NvidiaReport(cdi_searched=frozenset())
        self.settled = threading.Event()
        self._root = root
        self._on_change = on_change
        # Files close with this object, so a late `wake` never writes to a number that is in use again.
        read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._woken, self._waker = os.fdopen(read_end, "rb", 0), os.fdopen(write_end, "wb", 0)
        self._findings = Findings(root)
        self._children = Children(self._findings.take)
        self._cdi = CdiNames(root, cdi_dir, self.wake, write=write)
        self._stamps: dict[str, object] = {}
        self._gpus: dict[str, procfs.Gpu] = {}
        self._bindings: dict[str, int | None] = {}
        self._instances: dict[str, dict[str, object]] = {}
        self._slice_nodes: dict[tuple[str, int, int], tuple[str, ...]] = {}
        self._version: str | None = None
        self._imex_major: int | None = None
        self._library: Library | None = None
        self._serving: object = None
        self._serving_since = 0.0
        self._ticks = 0

    def wake(self) -> None:
        with contextlib.suppress(ValueError, OSError):  # The thread has ended.
            self._waker.write(b"\n")

    def run(self) -> None:
        kernel_log = KernelLog(self._root)
        followed, next_tick = None, 0.0
        try:
            while wish := self.wish:
                try:
                    if wish != followed or time.monotonic() >= next_tick:
                        self._follow_host(wish, is_new=wish != followed)
                        followed, next_tick = wish, time.monotonic() + TICK_SECONDS
                    self._act(wish)
                    self._listen(kernel_log, next_tick)
                except Exception:  # Health must go on, whatever one look at the host ran into.
                    log.exception("Following NVIDIA's driver failed")
                    self.settled.set()
                    time.sleep(TICK_SECONDS)
        finally:
            self._children.close()
            kernel_log.close()
            self._woken.close()
            self._waker.close()
            self.settled.set()

    def _listen(self, kernel_log: KernelLog, until: float) -> None:
        """Return at the given time, or as soon as there is something to act on."""
        poller = select.poll()
        for descriptor in (self._woken.fileno(), kernel_log.descriptor, *self._children.descriptors()):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        while ready := poller.poll(max(0, until - time.monotonic()) * 1000):
            heard = time.monotonic() >= until
            for descriptor, _ in ready:
                if descriptor == kernel_log.descriptor:
                    events = [event for event in kernel_log.read() if event.address in self._gpus]
                    for event in events:
                        self._findings.take(event)
                    if any(event.code == xids.NEW_RECOVERY_ACTION for event in events):
                        self._children.ask_again()
                    heard |= bool(events) or kernel_log.descriptor is None
                    continue
                if descriptor == self._woken.fileno():
                    self._woken.read(4096)
                else:
                    self._children.read(descriptor)
                heard = True
            if heard:
                return

    def _follow_host(self, wish: Wish, *, is_new: bool) -> None:
        changed = self._follow_gpus()
        if is_new or changed or self._ticks % LIBRARY_TICKS == 0:
            self._version = procfs.driver_version(self._root)
            self._library = find_library(self._root, wish.config.driver_root)
            self._imex_major = procfs.majors(self._root).get(notices.IMEX) if wish.config.imex else None
        self._ticks += 1
        instances = {address: procfs.mig_instances(self._root, g.minor) for address, g in self._gpus.items()}
        if changed or instances != self._instances:
            self._instances, self._slice_nodes = instances, {}
            for address, present in instances.items():
                self._findings.keep_slices(address, present)
            self._children.ask_again()
        library = self._library.path if self._library and not wish.paused_by else None
        serving = (library, self._version, self._bindings)
        if serving != self._serving:
            self._serving, self._serving_since = serving, time.monotonic()
            self._children.serve(library, self._gpus)

    def _follow_gpus(self) -> bool:
        """Reading a card's information calls into the driver, so it is read only when it may be new."""
        folder = self._root / procfs.GPUS
        bindings = {address: xids.binding(self._root, address) for address in list_names(folder)}
        stamps: dict[str, object] = {
            address: (binding, stamp(folder / address / "information"))
            for address, binding in bindings.items()
        }
        if stamps == self._stamps:
            return False
        gpus = {address: procfs.read_gpu(self._root, address) for address in stamps}
        self._gpus = {address: gpu for address, gpu in gpus.items() if gpu and not gpu.excluded}
        bindings = {address: bindings[address] for address in self._gpus}
        for address, _ in self._bindings.items() - bindings.items():
            self._findings.forget_health(address)
        self._stamps, self._bindings = stamps, bindings
        return True

    def _act(self, wish: Wish) -> None:
        findings, children = self._findings, self._children
        while not self.recalled.empty():
            findings.add(self.recalled.get())
        findings.drop_cleared()
        awaiting_reset = [
            a for a in self._gpus if findings.awaits_reset(a, answers=a not in children.unresponsive)
        ]
        children.tend(let_go=bool(awaiting_reset))

        absence = self._why_nvml_is_away(wish)
        heard_all = absence is not None or findings.answered >= self._gpus.keys()
        question = self._cdi_question(wish)
        if not wish.paused_by and (heard_all or time.monotonic() > self._serving_since + PATIENCE_SECONDS):
            self._cdi.refresh(question)
        settled = heard_all and (wish.paused_by or self._cdi.has_answered(question))

        report = self._make_report(wish, question, absence, awaiting_reset)
        if report != self.report:
            self.report = report
            self._on_change()
        if settled:
            self.settled.set()

    def _make_report(
        self, wish: Wish, question: Question, absence: str | None, awaiting_reset: list[str]
    ) -> NvidiaReport:
        findings, lacks_imex = self._findings, wish.config.imex and self._imex_major is None
        searched = self._cdi.searched(question)  # First, so that a search that ends just now leaves no gap.
        # A card in MIG mode has no name as a whole, so there is none to wait for.
        searched |= {gpu.uuid for gpu in self._gpus.values() if gpu.uuid} - question.needs.keys()
        cdi = self._cdi.names(question)
        labels, disagreement = notices.domain_labels(
            findings.cards[a] for a in self._gpus if a in findings.cards
        )
        lines = (
            notices.nvml_away(absence) if absence and self._gpus else None,
            notices.awaiting_reset(awaiting_reset) if awaiting_reset and not absence else None,
            *(notices.refused(address, why) for address, why in sorted(findings.refusals.items())),
            notices.no_cdi(cdi.problem, wish.config) if cdi.problem else None,
            notices.NO_IMEX if lacks_imex else None,
            disagreement,
        )
        return NvidiaReport(
            notices=tuple(filter(None, lines)),
            # The controller offers channels to every node that has the labels.
            labels={} if lacks_imex else labels,
            imex_major=self._imex_major,
            driver_root=question.driver_root,
            cards=dict(findings.cards),
            checkups=dict(findings.checkups),
            xids=findings.xids,
            cdi_devices=cdi.by_uuid,
            cdi_searched=searched,
            sliced=frozenset(address for address, present in self._instances.items() if present),
        )

    def _why_nvml_is_away(self, wish: Wish) -> str | None:
        if wish.paused_by:
            return f"the GPU Operator has paused the node's label {wish.paused_by}"
        if self._library is None:
            return why_missing(wish.config.driver_root)
        error = self._children.load_error
        return f"the library below {self._library.driver_root} fails: {error}" if error else None

    def _cdi_question(self, wish: Wish) -> Question:
        """Ask for a CDI name for each whole card and each slice, unless the config does without CDI."""
        needs = {}
        for address, gpu in self._gpus.items() if wish.config.uses_cdi else ():
            card = self._findings.cards.get(address)
            card = card if card and gpu.uuid in (None, card.uuid) else None
            if gpu.minor is None:
                continue
            whole, binding = f"/dev/nvidia{gpu.minor}", self._bindings[address]
            uuid = card.uuid if card else gpu.uuid
            # The toolkit lists a card in MIG mode by its slices alone.
            if uuid and not (card and card.mig) and not self._instances[address]:
                needs[uuid] = Need(address, binding, frozenset({whole}))
            for mig in card.slices if card else ():
                key = (address, mig.gi, mig.ci)
                if not self._slice_nodes.get(key):
                    self._slice_nodes[key] = procfs.slice_nodes(self._root, gpu.minor, mig.gi, mig.ci)
                needs[mig.uuid] = Need(address, binding, frozenset({whole, *self._slice_nodes[key]}))
        driver_root = self._library.driver_root if self._library else None
        return Question(driver_root, self._version, needs)

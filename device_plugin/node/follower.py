"""Keeps the ledger in step with the kubelet's checkpoint and pod folders, and waits on them where it must."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence

from device_plugin.host import checkpoint, files, kubelet
from device_plugin.model.errors import Refusal
from device_plugin.model.paths import Paths
from device_plugin.node import admission
from device_plugin.node.ledger import LockedLedger

REWRITE_WAIT = 2.0  # Every admission on the node waits while we wait for the kubelet's checkpoint.
LEAVER_WAIT = 8.0  # With a scan, still inside the kubelet's 30 s. After a refusal it tries again.

log = logging.getLogger(__name__)


class Follower:
    """Any thread may call any method. It reads and sleeps outside the ledger's lock."""

    def __init__(self, paths: Paths, locked: LockedLedger, clock: Callable[[], float]) -> None:
        self._paths = paths
        self._checkpoint = str(paths.checkpoint)
        self._locked = locked
        self._ledger = locked.ledger
        self._clock = clock
        self._reading = threading.Lock()  # Keeps an older checkpoint from being loaded over a newer one.

    def read_checkpoint(self) -> None:
        """Costs one stat while the kubelet has written nothing new."""
        holds = self._ledger.kubelet
        if files.stamp(self._checkpoint) == holds.stamp:
            return
        with self._reading:
            # Stamp before reading: a write in between then costs one more read, and hides nothing.
            if (stamp := files.stamp(self._checkpoint)) == holds.stamp:
                return
            try:
                found, damage = checkpoint.read(self._paths.checkpoint), None
            except checkpoint.DamagedCheckpoint as error:
                found = None
                damage = (
                    f"{self._checkpoint} is damaged ({error}). The kubelet rewrites it after our next list."
                )
            written = self._clock() - max(0, time.time() - stamp.mtime_ns / 1e9) if stamp else 0
            folders = kubelet.pod_folders(self._paths)
            kubelet_start = checkpoint.writer_start(self._paths, stamp)
            with self._locked.changing() as ledger:
                if damage and not holds.damage:
                    ledger.resends.update(ledger.offered_ids.keys())
                holds.damage = damage
                freed = holds.load(found, stamp, ledger.catalogue, written, kubelet_start, folders or ())
                ledger.leavers.add(freed if ledger.watches_pods else ())
                ledger.released_pods.clear()
                self._settle(folders)

    def find_ended(self) -> None:
        """Free what ended pods and failed admissions held."""
        with self._reading:
            folders, holds = kubelet.pod_folders(self._paths), self._ledger.kubelet
            has_forgotten = any(record.forgotten for record in holds.records)
            running = kubelet.pods_with_cgroups(self._paths.host_root) if has_forgotten else None
            with self._locked.lock:
                if running is not None:
                    holds.end_forgotten(running)
                changed = self._settle(folders)
        if changed:
            self._locked.wake_listeners()

    def find_ended_if_folders_changed(self) -> None:
        if self._ledger.kubelet.records and kubelet.pod_folders(self._paths) != self._ledger.pod_folders:
            self.find_ended()

    def _settle(self, folders: frozenset[str] | None) -> bool:
        """The caller has the lock. Return whether anything changed."""
        ledger, now = self._ledger, self._clock()
        ledger.pod_folders = folders or frozenset()
        ended = ledger.kubelet.find_ended(ledger.pods, folders, now)
        ledger.leavers.settle(ledger.pods, ledger.pod_folders, now)
        dropped, resend = ledger.kubelet.settle(now)
        ledger.resends.update(resend)
        if changed := ended or dropped or bool(resend):
            ledger.forget_derived()
            self._locked.forget_snapshot()
        return changed

    def wait_for_leavers(self, wanted: Sequence[tuple[str, str | None]]) -> None:
        """Wait until no stopping pod has one of the devices, or raise Refusal."""
        ledger, deadline = self._ledger, time.monotonic() + LEAVER_WAIT
        for attempt in itertools.count():
            with self._locked.lock:
                if not (holds := ledger.leavers.against(wanted, ledger.catalogue)):
                    return
                holder = ledger.view.holder(holds[0])
            problem = f"the last holder of {holds[0].key} is still stopping: {holder}"
            if time.monotonic() >= deadline:
                raise Refusal(f"{problem}. The kubelet will try again.")
            if not attempt:
                log.info("Waiting, as %s.", problem)
            time.sleep(0.1)
            self.find_ended()

    def refuse_double_grant(self, resource: str, ids: Sequence[str]) -> None:
        """The kubelet drops ended pods before it allocates, so a holder that it records now is alive."""
        with self._locked.lock:
            if not admission.doubly_given(self._ledger, resource, ids):
                return
        holds = self._ledger.kubelet
        before = holds.stamp
        with self._locked.changing() as ledger:
            ledger.resends[resource] += 1
        deadline = time.monotonic() + REWRITE_WAIT
        while holds.stamp == before and time.monotonic() < deadline:
            time.sleep(0.005)
            self.read_checkpoint()
        with self._locked.lock:
            if holds.stamp != before and (found := admission.doubly_given(ledger, resource, ids)):
                raise Refusal(
                    f"{resource} {found[0].id} is held by {ledger.view.holder(found[0])}. The kubelet "
                    "picked it twice, as it can when its pod-resources List is polled. Recreate the pod."
                )

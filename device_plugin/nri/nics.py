"""Decides when a claimed NIC moves into a pod and back, and keeps on disk what is needed to undo it."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import msgspec

from device_plugin.host import netlink, pci
from device_plugin.host.atomic import replace_file
from device_plugin.host.files import boot_id, read_text
from device_plugin.host.netns import find_netns, is_own_netns
from device_plugin.model.errors import Refusal
from device_plugin.model.holds import NicMove
from device_plugin.node.node import Node
from device_plugin.nri.workloads import PostEvent, Sandbox

log = logging.getLogger(__name__)

HOOK_SECONDS = 1.0  # A driver can take longer to move a NIC than the runtime's 2 s. The move then goes on.
MAX_RETRY_SECONDS = 30.0  # The kernel returns a NIC only when the last user of its namespace has gone.


class Moved(msgspec.Struct, frozen=True, kw_only=True):
    """Written before a NIC is touched, and removed once it is back."""

    boot: str | None
    claim_uid: str
    pod_uid: str
    sandbox_id: str
    netns: str
    was: netlink.HostLink
    inside: bool = False  # False while it is on its way in or out.


class _Retry(msgspec.Struct, frozen=True):
    failing_since: float
    due: float


class Nics:
    """One worker thread makes every move, in order. It alone changes the records."""

    def __init__(self, node: Node, post_event: PostEvent, wake: threading.Event) -> None:
        self._node = node
        self._root = node.paths.host_root
        self._post_event = post_event
        self._wake = wake
        self._file = node.paths.state_dir / "moved-nics.json"
        self._boot = boot_id(self._root)
        self._moved = self._load()  # By device key. Replaced whole, so that any thread may read it.
        self._retries: dict[str, _Retry] = {}  # By device key.
        self._worker = ThreadPoolExecutor(1, "nri-nics")
        self._last: Future[None] | None = None
        self._preloaded = False

    @property
    def any_moved(self) -> bool:
        return bool(self._moved)

    def stop(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def move_in(self, sandbox: Sandbox) -> bool:
        """Return whether the pod has all its NICs yet, or raise Refusal. May be repeated."""
        if self._missing(sandbox):
            try:
                self._submit(lambda: self._enter(sandbox)).result(HOOK_SECONDS)
            except TimeoutError:
                return False
        return True

    def move_out(self, sandbox_id: str) -> None:
        if self._is_busy() or any(each.sandbox_id == sandbox_id for each in self._moved.values()):
            wait([self._submit(lambda: self._leave(lambda it: it.sandbox_id == sandbox_id))], HOOK_SECONDS)

    def synchronize(self, sandboxes: Sequence[Sandbox]) -> None:
        """Make up for the hooks that we missed, without holding up the reply."""
        alive = {sandbox.id for sandbox in sandboxes}
        if self._moved:
            self._submit(lambda: self._leave(lambda moved: moved.sandbox_id not in alive))
        if any(claim.nic_moves for claim in self._node.snapshot().claims.values()):
            self._submit(lambda: self._enter_late(sandboxes))

    def tidy(self) -> None:
        """Take back NICs whose pod went without a hook, which needs no connection."""
        if not self._preloaded and any(claim.nic_moves for claim in self._node.snapshot().claims.values()):
            self._preloaded = True
            self._submit(netlink.preload)
        if not self._is_busy() and any(map(self._is_due, self._moved.values())):
            self._submit(lambda: self._leave(self._is_due))

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        def logged() -> None:
            try:
                work()
            except Exception as error:
                if not isinstance(error, Refusal):
                    log.exception("Moving a NIC failed.")
                raise

        self._last = future = self._worker.submit(logged)
        return future

    def _is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def _is_abandoned(self, moved: Moved) -> bool:
        claim = self._node.snapshot().claims.get(moved.claim_uid)
        if not (moved.inside and claim and moved.pod_uid in claim.pods):
            return True
        return not os.path.exists(find_netns(self._root, moved.netns))

    def _is_due(self, moved: Moved) -> bool:
        retry = self._retries.get(moved.was.key)
        return self._is_abandoned(moved) and (retry is None or time.monotonic() >= retry.due)

    def _missing(self, sandbox: Sandbox) -> list[tuple[str, NicMove]]:
        snapshot = self._node.snapshot()
        there = {key for key, moved in self._moved.items() if moved.sandbox_id == sandbox.id and moved.inside}
        return [
            (claim.uid, move)
            for claim in snapshot.claims.values()
            if sandbox.pod.uid in claim.pods
            for move in claim.nic_moves
            if move.key not in there
        ]

    def _enter_late(self, sandboxes: Sequence[Sandbox]) -> None:
        for sandbox in filter(self._missing, sandboxes):
            try:
                self._enter(sandbox)
                self._post_event(
                    sandbox.pod, "NICMovedLate", "It started without its NICs, and now has them."
                )
            except Refusal as refusal:
                self._post_event(sandbox.pod, "NICNotMoved", f"It runs without its NICs: {refusal}.")

    def _enter(self, sandbox: Sandbox) -> None:
        missing = self._missing(sandbox)
        keys = {move.key for _, move in missing}
        for claim_uid, move in missing:
            try:
                self._enter_one(sandbox, claim_uid, move)
            except OSError as error:
                self._leave(lambda moved: moved.sandbox_id == sandbox.id and moved.was.key in keys)
                raise Refusal(f"cannot move NIC {move.key} into pod {sandbox.pod}: {error}") from error
            finally:
                self._wake.set()

    def _enter_one(self, sandbox: Sandbox, claim_uid: str, move: NicMove) -> None:
        if not sandbox.netns or is_own_netns(netns := find_netns(self._root, sandbox.netns)):
            raise OSError("the pod uses the host's network. Remove hostNetwork, or the pool's moveIntoPod")
        if any(each.uplink for each in self._node.snapshot().inventory.devices if each.key == move.key):
            raise OSError(netlink.UPLINK)
        if earlier := self._moved.get(move.key):
            self._bring_back(earlier)
        # The host's settings may have changed since the claim was prepared.
        was = netlink.read_host_link(self._root, move)
        moved = Moved(
            boot=self._boot,
            claim_uid=claim_uid,
            pod_uid=sandbox.pod.uid,
            sandbox_id=sandbox.id,
            netns=sandbox.netns,
            was=was,
        )
        self._save(self._moved | {move.key: moved})
        netlink.move_in(self._root, was, move, netns)
        self._save(self._moved | {move.key: msgspec.structs.replace(moved, inside=True)})
        log.info("Moved NIC %s (%s) into pod %s.", move.key, was.name, sandbox.pod)

    def _leave(self, is_over: Callable[[Moved], bool]) -> None:
        for moved in filter(is_over, self._moved.values()):
            key = moved.was.key
            try:
                self._bring_back(moved)
            except OSError as error:
                now = time.monotonic()
                since = self._retries.get(key, _Retry(now, now)).failing_since
                self._retries[key] = _Retry(since, now + min((now - since) / 4, MAX_RETRY_SECONDS))
                notice = f"NIC {key} ({moved.was.name}) is not back from its pod yet: {error}."
                self._node.set_notice(f"nic {key}", notice)

    def _bring_back(self, moved: Moved) -> None:
        key = moved.was.key
        self._moved = self._moved | {key: msgspec.structs.replace(moved, inside=False)}
        with contextlib.suppress(OSError):  # A full disk must not keep the NIC away.
            self._save(self._moved)
        try:
            netlink.move_back(self._root, moved.was, find_netns(self._root, moved.netns))
            log.info("NIC %s is back on the host as %s.", key, moved.was.name)
        except OSError:
            if os.path.exists(pci.folder_of(self._root, key)):  # A virtual function may have been removed.
                raise
        self._save({other: each for other, each in self._moved.items() if other != key})
        self._retries.pop(key, None)
        self._node.set_notice(f"nic {key}", None)

    def _save(self, moved: dict[str, Moved]) -> None:
        replace_file(self._file, msgspec.json.encode(moved))  # A power cut resets the NICs too.
        self._moved = moved

    def _load(self) -> dict[str, Moved]:
        try:
            saved = msgspec.json.decode(read_text(self._file) or "{}", type=dict[str, Moved])
        except msgspec.DecodeError as error:
            log.warning("%s is damaged (%s). NICs now in pods will keep the pods' names.", self._file, error)
            return {}
        return {key: moved for key, moved in saved.items() if moved.boot == self._boot}

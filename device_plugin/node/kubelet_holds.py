"""Holds through the kubelet: its checkpoint, plus our grants that it has not recorded yet."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import msgspec

from device_plugin.host.checkpoint import Checkpoint, Entry
from device_plugin.host.files import Stamp
from device_plugin.model.holds import Hold, Pod
from device_plugin.node import records
from device_plugin.node.catalogue import Catalogue
from device_plugin.node.records import Keys, Record

CONFIRM_SECONDS = 30  # An admission takes milliseconds, so a grant unrecorded for this long has failed.
REWRITE_SECONDS = 3  # For the kubelet to rewrite its checkpoint after a list, on a slow disk.
FOLDER_SECONDS = 5  # The kubelet makes a pod's folder only after it has admitted the pod.
CONTAINER_SECONDS = 5  # Calls further apart are not for one container.


class _Pending(msgspec.Struct):
    holds: list[Hold]
    at: float
    stamp: Stamp | None
    ended: frozenset[str]  # Pods that had ended by then, whose records cannot be of this grant.
    doubted: bool = False


class KubeletHolds:
    """Not thread-safe: the node's lock guards it."""

    def __init__(self, saved: Iterable[Record], kubelet_start: int | None) -> None:
        self.records = list(saved)
        self.kubelet_start = kubelet_start  # Of the kubelet that wrote them.
        self.stamp: Stamp | None = Stamp(0, 0, 0)  # Like no file's, and not like a missing file's either.
        self.damage: str | None = None  # Why the checkpoint cannot be read.
        self.ended: frozenset[str] = frozenset()  # Pods whose records no longer hold.
        self.aliases: dict[tuple[str, str], Keys] = {}  # What each ID that the kubelet has held stands for.
        self._pending: dict[tuple[str, str], _Pending] = {}
        self._finished: set[str] = set()  # Seen in a terminal phase. A pod's folder outlives its object.
        self._folder_due: dict[str, float] = {}
        self._admitting: dict[str, list[str]] = {}
        self._admitting_since: tuple[Stamp | None, float] = (None, 0)

    def load(
        self,
        checkpoint: Checkpoint | None,
        stamp: Stamp | None,
        catalogue: Catalogue,
        written: float,
        kubelet_start: int | None = None,
        folders: Collection[str] = (),
    ) -> list[Record]:
        """Take a new version of the checkpoint, or None if it is missing or damaged. Return what it freed."""
        self.stamp = stamp
        earlier = self.records
        self.records = records.resolve(checkpoint.entries, catalogue, earlier) if checkpoint else []
        recorded = {record.identity for record in self.records}
        # A kubelet also discards a checkpoint whose checksum is wrong, which only Go can work out.
        is_new = None not in (kubelet_start, self.kubelet_start) and kubelet_start != self.kubelet_start
        discarded = is_new and recorded.isdisjoint(record.identity for record in earlier)
        self.kubelet_start = kubelet_start or self.kubelet_start
        freed = []
        for record in earlier:
            if record.identity in recorded or record.entry.pod_uid in self.ended:
                continue
            if checkpoint is None or record.forgotten or (discarded and record.entry.pod_uid in folders):
                self.records.append(msgspec.structs.replace(record, forgotten=True))
            else:
                freed.append(record)
        due = self._folder_due
        self._folder_due = {uid: due.get(uid, written + FOLDER_SECONDS) for uid in self._pod_uids()}
        # The kubelet drops ended pods as it allocates, and a static pod's UID can then be a new pod's.
        self._finished.intersection_update(() if self._pending else self._folder_due)
        self._note_aliases()
        return freed

    def resolve_again(self, catalogue: Catalogue) -> None:
        entries = [record.entry for record in self.records if not record.forgotten]
        forgotten = [record for record in self.records if record.forgotten]
        self.records = records.resolve(entries, catalogue, self.records) + forgotten
        self._note_aliases()

    def end_forgotten(self, running: Collection[str]) -> None:
        """Without an API server, only its processes show whether a pod that the kubelet forgot is over."""
        recorded = {record.entry.pod_uid for record in self.records if not record.forgotten}
        self._finished |= self._pod_uids().difference(recorded, running)

    def find_ended(self, pods: Mapping[str, Pod], folders: frozenset[str] | None, now: float) -> bool:
        """A pod's absence from the API server proves nothing. Return whether anything changed."""
        ended = set()
        for uid in self._pod_uids():
            pod = pods.get(uid)
            if pod.finished if pod else uid in self._finished:
                ended.add(uid)
                self._finished.add(uid)
            elif folders is not None and uid in folders:
                self._folder_due[uid] = 0
            elif folders is not None and pod is None and now >= self._folder_due.get(uid, 0):
                ended.add(uid)
        changed, self.ended = ended != self.ended, frozenset(ended)
        return changed

    def settle(self, now: float) -> tuple[bool, set[str]]:
        """Drop recorded and failed grants. Return whether any went, and the lists to send again."""
        if not self._pending:
            return False, set()
        recorded: dict[tuple[str, str], set[str]] = {}
        for record in self.records:
            for id in () if record.forgotten else record.keys:
                recorded.setdefault((record.entry.resource, id), set()).add(record.entry.pod_uid)
        done, resend = [], set()
        for name, pending in self._pending.items():
            if recorded.get(name, set()) - pending.ended and pending.stamp != self.stamp:
                done.append(name)
            elif pending.doubted:
                if now - pending.at > REWRITE_SECONDS and self.damage is None:
                    done.append(name)
            elif now - pending.at > CONFIRM_SECONDS:
                pending.doubted, pending.at = True, now
                resend.add(name[0])
        for name in done:
            del self._pending[name]
        return bool(done), resend

    def grant(self, resource: str, holds: Mapping[str, list[Hold]], now: float) -> None:
        self.siblings(resource, now)
        self._admitting[resource] = [hold.key for each in holds.values() for hold in each]
        self._admitting_since = (self.stamp, now)
        for id, each in holds.items():
            self._pending[resource, id] = _Pending(each, now, self.stamp, self.ended)

    def withdraw(self, resource: str, free_ids: Collection[str]) -> None:
        """The kubelet offers these IDs again, so the admission that they were granted to is over."""
        for name in [name for name in self._pending if name[1] in free_ids and name[0] == resource]:
            del self._pending[name]

    def siblings(self, resource: str, now: float) -> list[str]:
        """Return the devices of other resources that the container being admitted already got.

        The kubelet rewrites its checkpoint after each container, and asks for no resource twice in between.
        A wrong guess costs locality, never correctness.
        """
        stamp, since = self._admitting_since
        if stamp != self.stamp or resource in self._admitting or now - since > CONTAINER_SECONDS:
            self._admitting = {}
        return [key for keys in self._admitting.values() for key in keys]

    def live(self) -> Iterator[Record]:
        return (record for record in self.records if record.entry.pod_uid not in self.ended)

    def recorded_holds(self, catalogue: Catalogue) -> Iterator[Hold]:
        for record in self.live():
            for id, keys in record.keys.items():
                yield from holds_of(
                    record.entry.resource, id, keys, catalogue, record.entry, record.forgotten
                )

    def pending_holds(self) -> list[Hold]:
        return [hold for pending in self._pending.values() for hold in pending.holds]

    def _pod_uids(self) -> set[str]:
        return {record.entry.pod_uid for record in self.records}

    def _note_aliases(self) -> None:
        self.aliases |= {(r.entry.resource, id): keys for r in self.records for id, keys in r.keys.items()}


def holds_of(
    resource: str,
    id: str,
    keys: Keys,
    catalogue: Catalogue,
    entry: Entry | None = None,
    forgotten: bool = False,
) -> list[Hold]:
    return [
        Hold(
            key=key,
            api="device-plugin",
            shared_as=id if len(keys) > 1 or catalogue.is_share(resource, id, key) else None,
            resource=resource,
            id=None if forgotten else id,
            pod_uids=(entry.pod_uid,) if entry else (),
            container=entry.container if entry else None,
        )
        for key in keys
    ]

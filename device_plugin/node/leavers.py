"""Pods whose devices the kubelet has freed, and whose containers may still run.

The kubelet frees the devices of a pod that is deleted by force at once, and only then stops it.
"""

from collections.abc import Iterable, Mapping

from device_plugin.model.holds import Hold, Pod
from device_plugin.node.catalogue import Catalogue
from device_plugin.node.kubelet_holds import holds_of
from device_plugin.node.records import Record
from device_plugin.node.view import HoldIndex

LEAVE_SECONDS = 60  # Twice a pod's default grace period. A stuck volume can keep its folder for ever.


class Leavers:
    """Not thread-safe: the node's lock guards it."""

    def __init__(self, saved: Iterable[Record]) -> None:
        self._due: list[tuple[Record, float | None]] = [(record, None) for record in saved]

    @property
    def records(self) -> tuple[Record, ...]:
        return tuple(record for record, _ in self._due)

    def add(self, records: Iterable[Record]) -> None:
        self._due += [(record, None) for record in records]

    def settle(self, pods: Mapping[str, Pod], folders: frozenset[str], now: float) -> None:
        """The kubelet removes a pod's folder once its containers have stopped."""
        self._due = [
            (record, due or now + LEAVE_SECONDS)
            for record, due in self._due
            if (uid := record.entry.pod_uid) in folders
            and not (uid in pods and pods[uid].finished)
            and (due is None or now < due)
        ]

    def against(self, wanted: Iterable[tuple[str, str | None]], catalogue: Catalogue) -> list[Hold]:
        """`wanted` has each device's key, and the replica's ID where it is shared."""
        index = HoldIndex(
            hold
            for record in self.records
            for id, keys in record.keys.items()
            for hold in holds_of(record.entry.resource, id, keys, catalogue, record.entry)
        )
        return [hold for key, replica in wanted for hold in index.against(key, replica)]

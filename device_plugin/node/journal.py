"""Logs what changed between two snapshots, and so nothing at rest."""

import logging
from collections import Counter

from device_plugin.node.snapshot import Snapshot

log = logging.getLogger(__name__)


def log_changes(before: Snapshot | None, after: Snapshot) -> None:
    if before is after:
        return
    if before and before.config != after.config:
        log.info("The config is reloaded.")
    if before is None or _summary(before) != _summary(after):
        log.info("%s", _summary(after))
    faults = before.faults if before else {}
    for key, fault in after.faults.items():
        if fault != faults.get(key):
            log.warning("Device %s is unhealthy: %s.", key, fault.rstrip("."))
    for device in after.inventory.devices:
        if device.key in faults and device.key not in after.faults:
            log.info("Device %s is healthy again.", device.key)
    for notice in after.notices:
        if before is None or notice not in before.notices:
            log.warning("%s", notice)


def _summary(snapshot: Snapshot) -> str:
    counts = Counter(offer.resource for offer in snapshot.inventory.offers for _ in offer.ids)
    found = ", ".join(f"{count} {resource}" for resource, count in sorted(counts.items()))
    return f"Found {found}." if found else "Found no device to offer; waiting for one, or for its driver."

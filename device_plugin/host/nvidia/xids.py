"""Which errors take a GPU out of service, and what shows that it is well again."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from device_plugin.model.nvidia import Checkup, Xid

DOUBLE_BIT_ECC = 48
OFF_THE_BUS = 79
NEW_RECOVERY_ACTION = 154
_APPLICATION = {13, 31, 43, 45, 68, 94, 109}
# A retired page, corrected errors and test messages. A checkup reads a new recovery action.
_INFORMATION = {63, 92, 106, 107, 121, NEW_RECOVERY_ACTION}
_MEMORY = {DOUBLE_BIT_ECC, 64, 95, 140}
_NAMES = {
    DOUBLE_BIT_ECC: "double-bit ECC error",
    64: "bad memory could not be retired",
    74: "NVLink error",
    OFF_THE_BUS: "fallen off the bus",
    95: "uncontained memory error",
    119: "GSP timeout",
    120: "GSP error",
    140: "unrecovered ECC error",
}
_ACTIONS = {1: "a GPU reset", 2: "a reboot", 3: "its peer-to-peer jobs to end", 4: "a drain and a GPU reset"}
# The driver decides on a recovery action just after the Xid, so an earlier reading says nothing.
VERDICT_SECONDS = 2.0


def is_fatal(code: int) -> bool:
    return code not in _APPLICATION and code not in _INFORMATION


def describe(xid: Xid) -> str:
    name = f" ({_NAMES[xid.code]})" if xid.code in _NAMES else ""
    return f"Xid {xid.code}{name}: reset the GPU or reboot the node"


def complaint(checkup: Checkup | None) -> str | None:
    """Return what is wrong with a card by this reading alone."""
    if checkup and checkup.recovery_action:
        action = _ACTIONS.get(checkup.recovery_action, f"recovery action {checkup.recovery_action}")
        return f"NVIDIA's driver asks for {action}"
    return checkup.error if checkup else None


def binding(root: Path, address: str) -> int | None:
    """sysfs makes this link anew, with a new inode number, each time that a driver takes the card."""
    try:
        return os.lstat(root / "sys/bus/pci/devices" / address / "driver").st_ino
    except OSError:
        return None


def is_cleared(root: Path, xid: Xid, checkup: Checkup | None) -> bool:
    if binding(root, xid.address) not in (None, xid.binding):
        return True
    if checkup is None or checkup.at < xid.at + VERDICT_SECONDS or complaint(checkup):
        return False
    if xid.code in _MEMORY and checkup.repair_pending:
        return False
    was_reset = checkup.energy is not None and xid.energy is not None and checkup.energy < xid.energy
    return (
        was_reset
        or checkup.recovery_action == 0
        or xid.code == OFF_THE_BUS  # It answers again.
        or (xid.code == DOUBLE_BIT_ECC and checkup.ecc_errors == 0)
    )


def to_memory(xids: list[Xid]) -> dict[str, int | str]:
    """Keep the latest Xid of each code, as each code has its own evidence."""
    ordered = sorted(xids, key=lambda xid: xid.at)
    return {f"xid{xid.code}": msgspec.json.encode(xid).decode() for xid in ordered}


def from_memory(memory: Mapping[str, int | str]) -> list[Xid]:
    return [msgspec.json.decode(str(text), type=Xid) for key, text in memory.items() if key.startswith("xid")]

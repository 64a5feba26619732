"""Finds the driver's root on the host by its NVML library."""

import os
from pathlib import Path

import msgspec

from device_plugin.host.files import below
from device_plugin.host.nvidia import procfs

OPERATOR_ROOT = "/run/nvidia/driver"
_ROOTS = (OPERATOR_ROOT, "/")
_MULTIARCH = f"lib/{os.uname().machine}-linux-gnu"
_FOLDERS = ("/usr/lib64", f"/usr/{_MULTIARCH}", "/lib64", f"/{_MULTIARCH}", "/usr/lib")
_NAME = "libnvidia-ml.so.1"


class Library(msgspec.Struct, frozen=True):
    driver_root: str  # As the host names it.
    path: Path  # As this process can open it.


def find_library(root: Path, configured: str | None) -> Library | None:
    found = [
        Library(driver_root, path)
        for driver_root in ([configured] if configured else _ROOTS)
        for folder in _FOLDERS
        if os.path.isfile(path := below(below(root, driver_root), f"{folder}/{_NAME}"))
    ]
    # A host may keep the library of a driver that no longer runs.
    running = f".so.{procfs.driver_version(root)}"
    return max(found, key=lambda library: library.path.name.endswith(running), default=None)


def why_missing(configured: str | None) -> str:
    return (
        f"there is no {_NAME} below {configured or ' or '.join(_ROOTS)}. "
        "Install the driver's libraries, or set nvidia.driverRoot"
    )

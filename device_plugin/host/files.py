"""Reads the kernel's small text files. What cannot be read is absent, never zero."""

import os
from pathlib import Path

MAX_BYTES = 1 << 20  # A sysfs attribute is one page; a few procfs tables are longer.


def read_text(path: Path | str) -> str | None:
    try:
        with open(path, "rb", buffering=4096) as file:
            return file.read(MAX_BYTES).decode("utf-8-sig", "replace").strip()
    except OSError:
        return None


def read_int(path: Path | str, base: int = 10) -> int | None:
    try:
        return int(read_text(path) or "", base)
    except ValueError:
        return None


def list_names(folder: Path | str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def link_name(path: Path | str) -> str | None:
    """Return the last part of a link's target, which is how sysfs names a driver or a parent."""
    try:
        return os.path.basename(os.readlink(path))
    except OSError:
        return None

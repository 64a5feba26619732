"""Finds a program among the host's running processes."""

import itertools
from pathlib import Path

from device_plugin.host import files


def flags_of(root: Path, program: str) -> dict[str, str] | None:
    """Return the word after each flag on its command line, or None if it is not running."""
    for pid in files.list_numbers(root / "proc", ""):
        if files.read_text(f"{root}/proc/{pid}/comm") == program:
            words = (files.read_text(f"{root}/proc/{pid}/cmdline") or "").split("\0")
            parts = [part for word in words for part in word.split("=", 1)]
            return {flag: value for flag, value in itertools.pairwise(parts) if flag.startswith("-")}
    return None

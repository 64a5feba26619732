"""Runs code inside another network namespace, without a fork and without leaving a thread there."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from device_plugin.host.files import below

T = TypeVar("T")

OWN_NETNS = Path("/proc/thread-self/ns/net")  # The host's, since the agent uses hostNetwork.
_CLONE_NEWNET = 0x40000000


def find_netns(root: Path, runtime_path: str) -> Path:
    """Return where we find a namespace that the runtime names. A made-up host has none below its root."""
    folder, name = os.path.split(runtime_path)  # The last part may be one of procfs's magic links.
    path = below(root, folder) / name
    return path if os.path.exists(path) else Path(runtime_path)


def is_own_netns(path: Path) -> bool:
    return os.path.samefile(path, OWN_NETNS)


def run_in(netns: Path, work: Callable[[], T]) -> T:
    """A namespace belongs to a thread, so a new one enters it, works and ends."""
    import ctypes  # Python has os.setns only from 3.12.

    def enter_and_work() -> T:
        with open(netns, "rb") as handle:
            if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(netns))
        return work()

    with ThreadPoolExecutor(1, "netns") as visitor:
        return visitor.submit(enter_and_work).result()

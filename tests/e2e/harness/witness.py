"""Tells which container has which device from /proc alone. It asks no daemon, so it sees through faults."""

import contextlib
import itertools
import os
import threading
from pathlib import Path
from typing import NamedTuple

from tests.e2e.harness.processes import POLL_SECONDS

# Every container with a NIC has rdma_cm, so that is left out.
OWN_NODES = ("accel/*", "infiniband/uverbs*", "infiniband/umad*")


class Container(NamedTuple):
    pid: int
    pod: str
    id: str  # The runtime's.
    devices: frozenset[str]

    def cpus(self):
        return os.sched_getaffinity(self.pid)


def _read(pid):
    """Return the container whose first process this is, or None."""
    with contextlib.suppress(OSError):  # The process has ended.
        folder = Path("/proc", pid)
        variables = (folder / "environ").read_bytes().split(b"\0")
        # The runtime gives HOSTNAME to a pod's containers, and not to its sandbox.
        pod = next((each[9:].decode() for each in variables if each.startswith(b"HOSTNAME=")), None)
        if pod and f"NSpid:\t{pid}\t1\n" in (folder / "status").read_text():
            dev = folder / "root/dev"
            nodes = frozenset(path.name for pattern in OWN_NODES for path in dev.glob(pattern))
            groups = (folder / "cgroup").read_text().splitlines()
            id = max((line.rpartition("/")[2] for line in groups), key=len)
            return Container(int(pid), pod, id, nodes)
    return None


def _is_alive(container):
    try:
        return bool(Path(f"/proc/{container.pid}/environ").read_bytes())  # Empty for a zombie.
    except OSError:
        return False


class Witness:
    """Watches during a `with` block. `clashes` has each two pods that ran at once with the same device."""

    def __init__(self):
        self.clashes = set()
        self.seen = set()
        self._running = {}
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()

    def look(self):
        """Return the running containers, by the name of their pod."""
        with self._lock:
            found = (
                self._running.get(int(pid)) or _read(pid) for pid in os.listdir("/proc") if pid.isdigit()
            )
            # All are found before any is checked, so two that pass have really run at the same time.
            running = list(filter(_is_alive, list(filter(None, found))))
            self._running = {each.pid: each for each in running}
            self.seen.update(running)
            for one, other in itertools.combinations(running, 2):
                if both := one.devices & other.devices:
                    self.clashes.add((one.pod, other.pod, min(both)))
            return {each.pod: each for each in running}

    def _watch(self):
        while not self._over.wait(2 * POLL_SECONDS):
            self.look()

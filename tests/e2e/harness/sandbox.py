"""Holds all that a run creates on the machine, so that it goes even if the run is killed."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.e2e.harness.processes import python_calling, wait_until
from tests.e2e.harness.programs import REPOSITORY

CGROUP_ROOT = Path("/sys/fs/cgroup")


def cgroup_hierarchies():
    """Return (controllers, mount point, own group) of each. Version 2 names no controllers."""
    unified = CGROUP_ROOT / "unified" if (CGROUP_ROOT / "unified").exists() else CGROUP_ROOT
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        mount = CGROUP_ROOT / controllers.removeprefix("name=") if controllers else unified
        if (mount / "cgroup.procs").exists():
            found.append((controllers, mount, group.lstrip("/")))
    return found


class Sandbox:
    """A scratch folder, and cgroups that hide the machine's own from the kubelet."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="numa-e2e-"))
        # In version 2 a group that has processes cannot pass controllers on, so start at the top.
        self._groups = [
            (mount / own if controllers else mount) / self.folder.name
            for controllers, mount, own in cgroup_hierarchies()
        ]
        self._janitor = subprocess.Popen(
            python_calling(_clean_up_after_the_run, self.folder, *self._groups),
            stdin=subprocess.PIPE,
            cwd=REPOSITORY,
            start_new_session=True,
        )
        for group in self._groups:
            group.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):
                if (group / name).exists() and (group.parent / name).exists():
                    (group / name).write_text((group.parent / name).read_text())
        return self

    def __exit__(self, *_):
        self._janitor.communicate()

    def wrap(self, *command, namespaces=()):
        """Return a command line that runs `command` in here, with its own mounts and processes."""
        join = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
        unshare = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
        return ["sh", "-ec", join, "sh", *self._groups, "--", *unshare, *namespaces, *command]


def _remove_cgroup(top):
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):  # Busy until its processes are gone; the caller repeats.
            for pid in Path(folder, "cgroup.procs").read_text().split():
                os.kill(int(pid), signal.SIGKILL)
            Path(folder).rmdir()
    return not Path(top).exists()


def _clean_up_after_the_run(folder, *groups):
    """The janitor. However the run ends, that closes this process's input."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.read()
    for group in groups:
        wait_until(lambda group=group: _remove_cgroup(group), f"the removal of {group}")
    shutil.rmtree(folder)

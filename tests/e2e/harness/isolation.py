"""Turns fresh namespaces into a machine with two NUMA nodes, on which a kubelet can do no harm."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.e2e.harness.processes import run
from tests.e2e.harness.programs import DEBIAN
from tests.e2e.harness.sandbox import CGROUP_ROOT, cgroup_hierarchies

NAMESPACES = ("--net", "--uts", "--ipc", "--cgroup")
NODE_NAME = "node0"
# Ranges set aside for documentation. The network namespace has no link to the outside.
NODE_IP = "198.51.100.2"
SERVICE_IP = "203.0.113.1"
SERVICE_RANGE = "203.0.113.0/24"
POD_RANGE = "192.0.2.0/24"

RUN_DIR = Path("/run/harness")
LOG_DIR = RUN_DIR / "logs"
BASIC_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "kmsg", "ptmx")
DEVICE_LINKS = ("fd", "stdin", "stdout", "stderr")
DEVICE_FOLDERS = ("pts", "shm")

# These belong to the whole machine. The kubelet writes each one that does not already read so.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def _mount(kind, target, options="defaults"):
    Path(target).mkdir(parents=True, exist_ok=True)
    run("mount", "--no-mtab", "-t", kind, "-o", options, kind, target)


def _divert_writes(folder, scratch):
    upper, work = tempfile.mkdtemp(dir=scratch), tempfile.mkdtemp(dir=scratch)
    Path(upper).chmod(0o755)
    _mount("overlay", folder, f"lowerdir={folder},upperdir={upper},workdir={work}")


def _require_own_namespaces():
    if os.getpid() != 1:
        raise SystemExit("This would change the real machine. Run python -m tests.e2e.harness.")


def _make_network():
    socket.sethostname(NODE_NAME)
    commands = f"""
        link set lo up
        address add {SERVICE_IP}/32 dev lo
        link add uplink type veth peer name uplink-peer
        address add {NODE_IP}/24 dev uplink
        link set uplink-peer up
        link set uplink up
        route add default dev uplink
    """
    run("ip", "-batch", "-", input=commands.strip())


def _make_folders():
    _mount("tmpfs", "/run", "mode=755")
    LOG_DIR.mkdir(parents=True)
    _divert_writes("/var/lib", RUN_DIR)  # Keeps even the mount points below off the machine's disk.
    for folder in ("/var/log", "/var/lib/kubelet", "/var/lib/containerd", "/var/lib/cni"):
        _mount("tmpfs", folder, "mode=755")


def _make_dev():
    dev = RUN_DIR / "dev"
    _mount("tmpfs", dev, "mode=755")
    run("cp", "--archive", *(f"/dev/{name}" for name in BASIC_DEVICES + DEVICE_LINKS), dev)
    for name in DEVICE_FOLDERS:
        (dev / name).mkdir()
    run("mount", "--bind", "/dev/pts", dev / "pts")
    run("mount", "--move", dev, "/dev")


def _make_sys():
    hierarchies = cgroup_hierarchies()
    _mount("sysfs", "/sys")
    _mount("tmpfs", CGROUP_ROOT)
    for controllers, mount, _ in hierarchies:
        if not controllers:
            _mount("cgroup2", mount)
        elif controllers.startswith("name="):
            _mount("cgroup", mount, f"none,{controllers}")
        else:
            _mount("cgroup", mount, controllers)
    for name, value in KUBELET_SYSCTLS.items():
        stand_in = RUN_DIR / name.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{name}")


def _make_numa_nodes():
    """Put the even CPUs on node 0 and the odd ones on node 1."""
    top = Path("/sys/devices/system/node")
    _mount("tmpfs", top)
    for name in ("online", "possible", "has_cpu", "has_memory"):
        (top / name).write_text("0-1\n")
    for number, distances in enumerate(("10 21", "21 10")):
        node = top / f"node{number}"
        cpus = range(number, os.cpu_count(), 2)
        (node / "hugepages").mkdir(parents=True)
        (node / "distance").write_text(f"{distances}\n")
        (node / "meminfo").write_text(f"Node {number} MemTotal: {8 << 20} kB\n")
        (node / "cpulist").write_text(",".join(map(str, cpus)) + "\n")
        for cpu in cpus:
            (node / f"cpu{cpu}").symlink_to(f"../../cpu/cpu{cpu}")


def run_without_traces(scratch, *command):
    """Become `command`, with what it writes below /run and /var/lib sent to `scratch`."""
    _require_own_namespaces()
    for folder in ("/run", "/var/lib"):
        _divert_writes(folder, scratch)
    # buildah runs itself again with no LD_LIBRARY_PATH, so its libraries must be in the usual place.
    _mount("overlay", "/usr", f"lowerdir=/usr:{DEBIAN}/usr")
    os.execvp(command[0], command)


def run_as_init(*command):
    """Set the namespaces up, run `command`, and reap orphans until it ends."""
    _require_own_namespaces()
    _make_folders()
    _make_network()
    _make_sys()
    _make_numa_nodes()
    _make_dev()
    run("mount", "--make-rshared", "/")
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for pytest, which then reports.
    child = subprocess.Popen(command)
    while (ended := os.wait())[0] != child.pid:
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))

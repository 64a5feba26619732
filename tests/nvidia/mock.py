"""A mock NVIDIA driver for a made-up host: the NVML library, and the procfs files that go with it.

    nvml = MockNvml(host_root)        # Takes the GPUs that the host's procfs lists.
    nvml.xid(nvml.addresses[0], 79)   # Every method takes effect at once, also in a running agent.

It imports neither pytest nor anything that needs root, so end-to-end tests and benchmarks can use it.
"""

import dataclasses
import fcntl
import functools
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

from device_plugin.host.atomic import replace_file
from device_plugin.host.files import list_names, read_int
from device_plugin.host.nvidia import procfs

VERSION = "570.86.05"
LOST = "15"
NO_INSTANCE = 0xFFFFFFFF
_PROFILES = {"1": 0, "2": 1, "3": 2, "4": 3, "7": 4, "1+me": 7}  # NVML's number for each size.


def has_compiler():
    return shutil.which("cc") is not None


@functools.cache
def build_library():
    """Return the bytes of the library."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library")
        # Go programs unload the library, which its thread would not survive.
        flags = ["-shared", "-fPIC", "-O1", "-pthread", "-Wl,-z,nodelete,-soname,libnvidia-ml.so.1"]
        source = Path(__file__).with_name("mock_nvml.c")
        subprocess.run(["cc", *flags, "-o", output, source, "-ldl"], check=True)
        return output.read_bytes()


@dataclasses.dataclass
class Gpu:
    """The fields up to `energy` are in the order of the state file."""

    uuid: str
    minor: int
    numa: int
    state: str = "ok"  # Or hang, crash, or an NVML error number such as LOST.
    mig: int = 0
    fabric: int = 0  # 0: none, 1: not started, 2: in progress, 3: completed.
    fabric_status: int = 0
    cluster: str = "0" * 32
    clique: int = 0
    recovery_action: int = 0  # -1: the driver is too old to have one.
    ecc_errors: int = 0
    repair_pending: int = 0
    energy: int = 1_000_000
    links: tuple = ()  # The far end of each NVLink, or - for one that is down.
    slices: tuple = ()


class MockNvml:
    def __init__(self, root, driver_root="/", version=VERSION):
        self.root = Path(root)
        self.version = version
        self.start = "ok"  # What nvmlInit does: as Gpu.state. Call `save` after a change.
        self.folder = self.root / driver_root.strip("/") / "usr/lib64"
        self.library = self.folder / f"libnvidia-ml.so.{version}"
        self.gpus = {}
        for address in list_names(self.root / procfs.GPUS):
            gpu = procfs.read_gpu(self.root, address)
            numa = read_int(self.root / "sys/bus/pci/devices" / address / "numa_node") or 0
            self.gpus[address] = Gpu(gpu.uuid or f"GPU-{_uuid(address)}", gpu.minor, numa)
        self.addresses = list(self.gpus)
        self._events = []
        banner = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Mon Jan  6 00:00:00 UTC 2025\n"
        replace_file(self.root / "proc/driver/nvidia/version", banner.encode(), mode=0o644)
        self.save()
        replace_file(self.library, build_library(), mode=0o755)
        cuda = build_library().replace(b"libnvidia-ml.so.1", b"libcuda.so.1".ljust(17, b"\0"))  # Its soname.
        replace_file(self.folder / f"libcuda.so.{version}", cuda, mode=0o755)  # The toolkit looks for it.
        for name in ("libcuda.so", "libnvidia-ml.so"):
            (self.folder / f"{name}.1").unlink(missing_ok=True)
            (self.folder / f"{name}.1").symlink_to(f"{name}.{version}")

    def set(self, address, **fields):
        """Change fields of `Gpu`."""
        self.gpus[address] = dataclasses.replace(self.gpus[address], **fields)
        self.save()

    def bridge(self, one, other, count=12):
        self.set(one, links=self.gpus[one].links + (other,) * count)
        self.set(other, links=self.gpus[other].links + (one,) * count)

    def xid(self, address, code, gi=NO_INSTANCE, ci=NO_INSTANCE, **fields):
        """Log an Xid, and change fields with it. With recovery_action=1 it lasts until `reset`."""
        self._events.append(f"event {address} 8 {code} {gi} {ci}")
        self.set(address, **fields)

    def double_bit_error(self, address, **fields):
        self._events.append(f"event {address} 2 0 {NO_INSTANCE} {NO_INSTANCE}")
        self.set(address, ecc_errors=self.gpus[address].ecc_errors + 1, **fields)

    def reset(self, address):
        gpu = self.gpus[address]
        action, energy = min(gpu.recovery_action, 0), min(gpu.energy, gpu.energy // 2)
        self.set(address, state="ok", recovery_action=action, ecc_errors=0, repair_pending=0, energy=energy)

    def mig(self, address, *profiles, on=True):
        """Replace a card's slices with ones such as 1g.10gb, 1g.10gb+me or 1c.3g.40gb. Return their UUIDs."""
        minor = self.gpus[address].minor
        folder = self.root / f"proc/driver/nvidia/capabilities/gpu{minor}/mig"
        slices = []
        for gi, profile in enumerate(profiles, start=1):
            c, g, gb, suffix = re.fullmatch(r"(?:(\d)c\.)?(\d)g\.(\d+)gb(.*)", profile).groups()
            name, megabytes = f"MIG-{_uuid(f'{address} {gi} {profile}')}", int(gb) // 10 * 9984
            slices.append(f"{name} {gi} 0 {_PROFILES[g + suffix]} {g} {c or g} {megabytes}")
        self.set(address, mig=int(on), slices=tuple(slices))
        shutil.rmtree(folder, ignore_errors=True)
        for gi in range(1, len(profiles) + 1):
            first = 3 + minor * 135 + gi * 9  # As the driver numbers them.
            for path, cap in ((f"gi{gi}/access", first), (f"gi{gi}/ci0/access", first + 1)):
                text = f"DeviceFileMinor: {cap}\nDeviceFileMode: 292\nDeviceFileModify: 1\n"
                replace_file(folder / path, text.encode(), mode=0o644)
                replace_file(self.root / f"dev/nvidia-caps/nvidia-cap{cap}", b"", mode=0o644)
        return [line.split()[0] for line in slices]

    def is_open(self):
        """Whether some process has NVML initialised, which on real hardware would block a reset."""
        descriptor = os.open(self.library, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    def save(self):
        lines = [f"driver {self.version} {self.start}"]
        for address, gpu in self.gpus.items():
            *values, links, slices = dataclasses.astuple(gpu)
            lines.append(" ".join(map(str, ["gpu", address, *values])))
            lines += [f"link {address} {peer}" for peer in links]
            lines += [f"mig {address} {line}" for line in slices]
        replace_file(self.folder / "nvml-state", "\n".join([*lines, *self._events, ""]).encode(), mode=0o644)


def _uuid(seed):
    return uuid.uuid5(uuid.NAMESPACE_OID, seed)

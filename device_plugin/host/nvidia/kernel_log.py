"""Xids from the kernel's log, which needs no handle on the driver and so works while NVML is away."""

import contextlib
import os
import re
from pathlib import Path

from device_plugin.host.nvidia.messages import Event

# A priority below 8 is the kernel's own: a line that a process writes never has one.
_XID = re.compile(
    rb"(?m)^[0-7],[^;\n]*;NVRM: Xid \(PCI:([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})"
    rb"(?: GPU-I:([0-9]{1,9}))?(?: GPU-CI:([0-9]{1,9}))?\): ([0-9]{1,9})"
)


class KernelLog:
    """Reads what is logged from now on, if the log may be read at all."""

    def __init__(self, root: Path) -> None:
        self.descriptor: int | None = None
        with contextlib.suppress(OSError):
            self.descriptor = os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self.descriptor, 0, os.SEEK_END)

    def read(self) -> list[Event]:
        assert self.descriptor is not None
        try:
            data = os.read(self.descriptor, 1 << 16)
        except (BlockingIOError, BrokenPipeError):  # The second: the log has overtaken this reader.
            return []
        except OSError:
            data = b""
        if not data:
            self.close()
        return [
            Event(
                address=f"{slot.decode()}.0",
                code=int(code),
                gi=int(gi) if gi else None,
                ci=int(ci) if ci else None,
            )
            for slot, gi, ci, code in _XID.findall(data)
        ]

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

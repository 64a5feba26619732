"""What NVIDIA's driver stack on the host adds to sysfs and procfs."""

import msgspec


class NvidiaReport(msgspec.Struct, frozen=True, kw_only=True):
    notices: tuple[str, ...] = ()  # Such as why NVML is not loaded.
    labels: dict[str, str] = {}  # The node's NVLink domain.
    imex_major: int | None = None

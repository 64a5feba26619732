"""What NVIDIA's kernel driver shows without any library."""

import re
from pathlib import Path

import msgspec

from device_plugin.host.files import list_names, read_text, stamp

GPUS = "proc/driver/nvidia/gpus"
_CAPABILITIES = "proc/driver/nvidia/capabilities"
_UUID = re.compile(r"GPU-[0-9A-Za-z-]{1,59}")  # Older drivers print question marks until they know it.
_NUMBER = re.compile(r"[0-9]{1,9}")


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    model: str | None = None
    uuid: str | None = None
    minor: int | None = None
    excluded: bool = False


def read_gpu(root: Path, address: str) -> Gpu | None:
    """Return None if the driver does not have the card."""
    folder = root / GPUS / address
    fields = _fields(folder / "information")
    if not fields and not folder.is_dir():
        return None
    uuid = fields.get("GPU UUID", "")
    return Gpu(
        model=fields.get("Model") or None,
        uuid=uuid if _UUID.fullmatch(uuid) else None,
        minor=_number(fields.get("Device Minor")),
        excluded=fields.get("GPU Excluded", fields.get("Blacklisted")) == "Yes",
    )


def slice_nodes(root: Path, minor: int, gi: int, ci: int) -> tuple[str, ...]:
    """Return the two nodes that open a MIG slice, or none if the driver does not have it."""
    instance = root / _CAPABILITIES / f"gpu{minor}/mig/gi{gi}"
    files = (instance / "access", instance / f"ci{ci}/access")
    minors = [_number(_fields(file).get("DeviceFileMinor")) for file in files]
    return () if None in minors else tuple(f"/dev/nvidia-caps/nvidia-cap{number}" for number in minors)


def driver_version(root: Path) -> str | None:
    first_line = (read_text(root / "proc/driver/nvidia/version") or "").partition("\n")[0]
    match = re.search(r"\s([0-9]+\.[0-9]+(\.[0-9]+)?)(\s|$)", first_line)
    return match[1] if match else None


def majors(root: Path) -> dict[str, int]:
    """Return the majors of the character devices, by name."""
    characters = (read_text(root / "proc/devices") or "").partition("Block devices")[0]
    return {name: int(major) for major, name in re.findall(r"(?m)^ *([0-9]{1,9}) +(\S+)", characters)}


def mig_instances(root: Path, minor: int | None) -> dict[str, object]:
    """Return the stamp of each GPU and compute instance, by gi1 or gi1/ci0. MIG mode does not show here."""
    folder = f"{root}/{_CAPABILITIES}/gpu{minor}/mig"
    found = []
    for gi in list_names(folder):
        if gi.startswith("gi"):
            found += [gi, *(f"{gi}/{ci}" for ci in list_names(f"{folder}/{gi}") if ci.startswith("ci"))]
    return {name: stamp(f"{folder}/{name}/access") for name in found}


def _fields(path: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in (read_text(path) or "").splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def _number(text: str | None) -> int | None:
    return int(text) if text and _NUMBER.fullmatch(text) else None

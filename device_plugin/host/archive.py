"""A host's files as a tar archive. Archives come with bug reports, so nothing in one is trusted."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import msgspec

from device_plugin.host import files
from device_plugin.model.errors import UserError
from device_plugin.model.nvidia import NvidiaReport

MAX_BYTES = 64 << 20  # Unpacked.
MAX_MEMBERS = 50_000
MAX_DEPTH = 40
MAX_HEADER = 2048  # Bytes of one long name or pax record, which older Pythons parse in quadratic time.
NVIDIA_FILE = "nvml.json"  # What NVML said, since a capture has no driver to ask.

_OPENERS: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}


class Link(msgspec.Struct, frozen=True):
    target: str


Entry = bytes | Link | None  # A file, a link or a folder.


class _Refused(Exception):
    pass


def pack(entries: Mapping[str, Entry]) -> bytes:
    """Return a .tar.gz with one top folder, and with no owner or time in it."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, entry in sorted(entries.items()):
            member = tarfile.TarInfo(f"host/{name}")
            if isinstance(entry, bytes):
                member.size = len(entry)
            elif entry is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            else:
                member.type, member.linkname = tarfile.SYMTYPE, entry.target
            tar.addfile(member, io.BytesIO(entry) if isinstance(entry, bytes) else None)
    return gzip.compress(buffer.getvalue(), mtime=0)


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack into an empty folder, and return the folder that stands for /. No name or link leaves it."""
    try:
        _write(_without_top_folder(_read(archive)), folder)
    except (
        *(_Refused, OSError, EOFError, ValueError, OverflowError, RecursionError, IndexError),
        *(tarfile.TarError, zlib.error, lzma.LZMAError),
    ) as error:
        problem = getattr(error, "strerror", None) or error
        raise UserError(
            f"cannot unpack {archive}: {problem}. Pass a tar archive made by `capture`, or a folder."
        ) from error
    return folder


def saved_nvidia(root: Path) -> NvidiaReport:
    """Return what NVML said on the captured host."""
    try:
        return msgspec.json.decode(files.read_text(root / NVIDIA_FILE) or "{}", type=NvidiaReport)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"the capture's {NVIDIA_FILE} is damaged: {error}. Make a new capture.") from error


class _Headers(io.BytesIO):
    """tarfile reads only headers through this."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MAX_HEADER:
            raise _Refused(f"a member's header is past the limit of {MAX_HEADER} bytes")
        return super().read(size)


def _read(archive: Path) -> dict[str, Entry]:
    with archive.open("rb") as raw:
        opener = _OPENERS.get(raw.read(2))
    stream: IO[bytes]
    with opener(archive) if opener else archive.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise _Refused(f"it unpacks to more than the limit of {MAX_BYTES >> 20} MiB")
    entries: dict[str, Entry] = {}
    total = 0
    with tarfile.open(fileobj=_Headers(data), mode="r:") as tar:
        for count, member in enumerate(tar, 1):
            name = _name(member.name)
            entries[name] = entry = _entry(member, data, entries)
            total += len(entry) if isinstance(entry, bytes) else 0
            while (name := posixpath.dirname(name)) not in entries:
                entries[name] = None
            if total > MAX_BYTES:
                raise _Refused(f"it unpacks to more than the limit of {MAX_BYTES >> 20} MiB")
            if max(count, len(entries)) > MAX_MEMBERS:
                raise _Refused(f"it has more than the limit of {MAX_MEMBERS} members")
    entries.pop("", None)
    for name in entries:
        if entries.get(posixpath.dirname(name)) is not None:
            raise _Refused(f"{name[:80]!r} is inside a link or a file")
    return entries


def _name(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise _Refused(f"the name {name[:80]!r} leads out of the archive")
    if len(parts) > MAX_DEPTH:
        raise _Refused(f"{name[:80]!r} is past the limit of {MAX_DEPTH} folders deep")
    return "/".join(parts)


def _entry(member: tarfile.TarInfo, data: bytes, earlier: Mapping[str, Entry]) -> Entry:
    if member.size < 0 or member.issparse():
        raise _Refused(f"{member.name[:80]!r} is no plain file")
    if member.isdir():
        return None
    if member.issym():
        return Link(member.linkname)
    if member.islnk():
        return earlier.get(_name(member.linkname), b"")
    # A device node or a pipe becomes an empty file.
    return data[member.offset_data : member.offset_data + member.size] if member.isreg() else b""


def _without_top_folder(entries: dict[str, Entry]) -> dict[str, Entry]:
    tops = [name for name in entries if "/" not in name]
    if len(tops) != 1 or tops[0] in ("sys", "proc", "dev"):
        return entries
    return {name.partition("/")[2]: entry for name, entry in entries.items() if "/" in name}


def _write(entries: Mapping[str, Entry], root: Path) -> None:
    links = {}
    for name, entry in sorted(entries.items()):
        if ".so." in name:
            continue  # The agent loads NVML from the host root, and must never run a stranger's code.
        if isinstance(entry, Link):
            links[name] = entry.target
        elif entry is None:
            os.mkdir(f"{root}/{name}")
        else:
            with open(f"{root}/{name}", "xb") as file:
                file.write(entry)
    # Links come last, so nothing is written through one. Each climbs exactly to the root and then descends.
    for name, target in links.items():
        inside = posixpath.normpath(posixpath.join("/", posixpath.dirname(name), target)).lstrip("/")
        os.symlink("../" * name.count("/") + (inside or "."), f"{root}/{name}")

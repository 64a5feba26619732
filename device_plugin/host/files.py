"""Reads the kernel's small text files. What cannot be read is absent, never zero."""

import os
from pathlib import Path

import msgspec

MAX_BYTES = 1 << 20  # A sysfs attribute is one page; a few procfs tables are longer.
MAX_LINKS = 40  # The kernel's own limit for one path.


class Stamp(msgspec.Struct, frozen=True):
    """Tells one version of a file or a socket from the next. Inodes are recycled, so one alone would not."""

    inode: int
    mtime_ns: int
    size: int


def stamp(path: Path | str) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_mtime_ns, status.st_size)


def below(root: Path, host_path: Path | str) -> Path:
    """Return where we find a path of the host. Its links, such as /var/run -> /run, stay below the root."""
    done: list[str] = []
    todo = str(host_path).split("/")
    links = 0
    while todo:
        part = todo.pop(0)
        if part == "..":
            del done[-1:]
        elif part not in ("", "."):
            try:
                target = os.readlink(os.path.join(root, *done, part))
            except OSError:
                done.append(part)
                continue
            links += 1
            if links > MAX_LINKS:
                return Path(os.devnull, "link-loop")  # Nothing can exist there.
            if target.startswith("/"):
                done.clear()
            todo[:0] = target.split("/")
    return root.joinpath(*done)


def read_text(path: Path | str) -> str | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)  # Half the cost of open(), and scans read thousands.
    except OSError:
        return None
    try:
        data = b""
        while len(data) < MAX_BYTES and (more := os.read(descriptor, 1 << 16)):
            data += more
        return data.decode("utf-8-sig", "replace").strip()
    except OSError:
        return None
    finally:
        os.close(descriptor)


def read_int(path: Path | str, base: int = 10) -> int | None:
    try:
        return int(read_text(path) or "", base)
    except ValueError:
        return None


def list_names(folder: Path | str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def link_name(path: Path | str) -> str | None:
    """Return the last part of a link's target, which is how sysfs names a driver or a parent."""
    try:
        return os.path.basename(os.readlink(path))
    except OSError:
        return None


def list_numbers(folder: Path | str, prefix: str) -> list[int]:
    """Return each N, in rising order, for which the folder has an entry `<prefix>N`."""
    tails = (name[len(prefix) :] for name in list_names(folder) if name.startswith(prefix))
    return sorted(int(tail) for tail in tails if tail.isdecimal())


def boot_id(root: Path) -> str | None:
    return read_text(root / "proc/sys/kernel/random/boot_id")

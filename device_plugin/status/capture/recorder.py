"""Notes what the code looks at below a root, so that a capture needs no list of files that could go stale.

Audit hooks would miss stat and readlink, so the functions themselves are wrapped while it records.
"""

import builtins
import contextlib
import io
import os
import posixpath
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from device_plugin.host.archive import Entry, Link
from device_plugin.host.files import MAX_BYTES, MAX_LINKS

_open = open  # Unwrapped, as is the next.
_stat = os.stat


class Recorder(contextlib.ExitStack):
    """It changes the whole process, so it is for commands and not for the agent."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._prefix = os.path.join(root, "")
        self._glanced: set[str] = set()  # Looked at without following a final link.
        self._followed: set[str] = set()
        self._listed: set[str] = set()
        self._contents: dict[str, bytes | None] = {}  # None: it cannot be read.

    def __enter__(self) -> "Recorder":
        for module, name, note in (
            (os, "readlink", self._glanced.add),
            (os, "lstat", self._glanced.add),
            (os, "stat", self._followed.add),
            (os, "listdir", self._listed.add),
            (os, "scandir", self._listed.add),
            (os, "open", self._read),
            (io, "open", self._read),
            (builtins, "open", self._read),
        ):
            self.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, self._noting(getattr(module, name), note))
        return self

    def entries(self) -> dict[str, Entry]:
        """Return what was looked at, by its path below the root. A file that nobody opened is empty."""
        entries: dict[str, Entry] = {}
        for path in self._glanced.copy():  # A hung look may still come back.
            if (folder := self._walk(posixpath.dirname(path), entries)) is not None:
                self._add(posixpath.join(folder, posixpath.basename(path)), entries)
        for path in self._followed.copy():
            self._walk(path, entries)
        for path in self._listed.copy():
            if (folder := self._walk(path, entries)) is not None:
                with contextlib.suppress(OSError):
                    for name in os.listdir(self._prefix + folder):
                        self._add(posixpath.join(folder, name), entries)
        for path, content in self._contents.copy().items():
            # A folder stands for a file that exists but cannot be read, as sysfs has many.
            if file := self._walk(path, entries):
                entries[file] = content
        return entries

    def _noting(self, function: Callable[..., Any], note: Callable[[str], None]) -> Callable[..., Any]:
        def noted(*arguments: Any, **keywords: Any) -> Any:
            path = str(arguments[0]) if arguments else ""
            if path.startswith(self._prefix):
                note(path.removeprefix(self._prefix))
            return function(*arguments, **keywords)

        return noted

    def _read(self, path: str) -> None:
        self._followed.add(path)
        with contextlib.suppress(OSError):
            if path not in self._contents and stat.S_ISREG(_stat(self._prefix + path).st_mode):
                self._contents[path] = None
                with _open(self._prefix + path, "rb") as file:
                    self._contents[path] = file.read(MAX_BYTES)

    def _walk(self, path: str, entries: dict[str, Entry]) -> str | None:
        """Add each step of a path, and return where it ends, or None if it leads nowhere."""
        here, todo, links = "", path.split("/"), 0
        while todo:
            part = todo.pop(0)
            if part == "..":
                here = posixpath.dirname(here)
            elif part not in ("", "."):
                step = posixpath.join(here, part)
                if not self._add(step, entries) or links > MAX_LINKS:
                    return None
                if isinstance(link := entries[step], Link):
                    here, links = "" if link.target.startswith("/") else here, links + 1
                    todo[:0] = link.target.split("/")
                else:
                    here = step
        return here

    def _add(self, name: str, entries: dict[str, Entry]) -> bool:
        if name not in entries and posixpath.basename(name) not in ("", ".", ".."):
            with contextlib.suppress(OSError):
                mode = os.lstat(self._prefix + name).st_mode
                if stat.S_ISLNK(mode):
                    entries[name] = Link(os.readlink(self._prefix + name))
                else:
                    entries[name] = None if stat.S_ISDIR(mode) else b""
        return name in entries

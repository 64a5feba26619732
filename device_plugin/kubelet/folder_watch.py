"""Wakes a loop when a file appears in a folder or leaves it."""

import contextlib
import os
import threading
from pathlib import Path

from watchdog.events import (
    FileCreatedEvent,
    FileDeletedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers.inotify import InotifyObserver


class FolderWatch(FileSystemEventHandler):
    """Only ever a shortcut: the loop that it wakes also runs on a timer."""

    def __init__(self, folder: Path, wake: threading.Event) -> None:
        self._folder = folder
        self._wake = wake
        self._inode: int | None = None
        self._observer = InotifyObserver(timeout=3600)  # It has nothing to do between events.
        self._observer.start()

    def renew(self) -> None:
        """A watch is silent once its folder has been recreated."""
        with contextlib.suppress(OSError):  # No folder yet, or the host is out of inotify watches.
            inode = os.stat(self._folder).st_ino
            if inode != self._inode or not all(each.is_alive() for each in self._observer.emitters):
                self._inode = inode
                self._observer.unschedule_all()
                kinds: list[type[FileSystemEvent]] = [FileCreatedEvent, FileDeletedEvent, FileMovedEvent]
                self._observer.schedule(self, str(self._folder), event_filter=kinds)
                self._wake.set()

    def on_any_event(self, event: FileSystemEvent) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._observer.stop()
        self._observer.join()

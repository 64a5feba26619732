"""Keeps the CDI names up to date in the background, as nvidia-ctk may take seconds."""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from device_plugin.host.files import below, list_names, stamp
from device_plugin.host.nvidia import specs, toolkit
from device_plugin.host.nvidia.library import OPERATOR_ROOT

RETRY_SECONDS = 30.0  # Finds a toolkit that is installed later, without running a failing one often.
_OPERATOR_STEPS = "/run/nvidia/validations"  # Its validator leaves a file for each step that is done.


class Question(msgspec.Struct, frozen=True):
    driver_root: str | None = None
    version: str | None = None
    needs: dict[str, specs.Need] = {}


class _Result(msgspec.Struct, frozen=True):
    question: Question = Question()
    files: object = None
    names: toolkit.Names = toolkit.Names()
    at: float = -math.inf


class CdiNames:
    def __init__(self, root: Path, cdi_dir: Path, on_done: Callable[[], None], *, write: bool) -> None:
        self._root = root
        self._cdi_dir = cdi_dir
        self._on_done = on_done
        self._write = write
        self._folders = toolkit.spec_folders(root, cdi_dir)
        self._result = _Result()
        self._working = False

    def refresh(self, question: Question) -> None:
        """Start a search if the driver, the devices or a spec has changed."""
        if self._working or not question.needs:
            return
        result = self._result
        due = result.names.problem and time.monotonic() > result.at + RETRY_SECONDS
        if due or question != result.question or self._files() != result.files:
            self._working = True
            threading.Thread(target=self._search, args=(question,), name="nvidia-cdi", daemon=True).start()

    def has_answered(self, question: Question) -> bool:
        return not question.needs or question == self._result.question

    def names(self, question: Question) -> toolkit.Names:
        """A name is withdrawn as soon as its device changes, and not only when the next search ends."""
        result = self._result
        if not (same := _searched(result.question, question)):
            return toolkit.Names()
        names = result.names
        return toolkit.Names({u: name for u, name in names.by_uuid.items() if u in same}, names.problem)

    def searched(self, question: Question) -> frozenset[str]:
        """Return the UUIDs that a search has covered: none while the GPU Operator installs its toolkit."""
        may_be_its = question.driver_root in (None, OPERATOR_ROOT)
        steps = may_be_its and list_names(below(self._root, _OPERATOR_STEPS))
        if steps and "toolkit-ready" not in steps:
            return frozenset()
        return frozenset(_searched(self._result.question, question))

    def _files(self) -> dict[Path, object]:
        paths = [path for folder in self._folders for path in specs.spec_files(folder)]
        return {path: version for path in paths if (version := stamp(path))}

    def _search(self, question: Question) -> None:
        try:
            files = self._files()
            names = toolkit.find_names(
                self._root, self._cdi_dir, question.driver_root, question.needs, write=self._write
            )
            own = self._cdi_dir / toolkit.OWN_FILE  # Our own writing is no news.
            files = {path: version for path, version in (files | {own: stamp(own)}).items() if version}
            self._result = _Result(question, files, names, time.monotonic())
        finally:
            self._working = False
        self._on_done()


def _searched(asked: Question, question: Question) -> set[str]:
    """Return the UUIDs for which the answer to an earlier question still holds."""
    if (asked.driver_root, asked.version) != (question.driver_root, question.version):
        return set()
    return {uuid for uuid, need in question.needs.items() if asked.needs.get(uuid) == need}

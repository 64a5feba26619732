"""The state file, and the lock that makes one agent its only owner."""

import errno
import fcntl
import logging
import os
import threading
import zlib
from pathlib import Path

import msgspec

from device_plugin.host import checkpoint, files
from device_plugin.host.atomic import replace_file
from device_plugin.model.device import Device
from device_plugin.model.errors import UserError
from device_plugin.model.holds import Claim, Pin
from device_plugin.model.paths import Paths
from device_plugin.node.records import Record

VERSION = 1

log = logging.getLogger(__name__)


class State(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    claims: tuple[Claim, ...] = ()
    pins: tuple[Pin, ...] = ()
    records: tuple[Record, ...] = ()
    resources: frozenset[str] = frozenset()  # Every resource that this agent has offered.
    node_addresses: tuple[str, ...] = ()
    # What follows holds only until a reboot.
    boot_id: str | None = None
    kubelet_start: int | None = None  # Of the kubelet that wrote the records.
    leavers: tuple[Record, ...] = ()
    devices: tuple[Device, ...] = ()  # So that a card that left the bus stays listed across our restart.
    memories: dict[str, dict[str, int | str]] = {}  # By device key: what its family's health check keeps.


class _Version(msgspec.Struct):
    version: int


class _Envelope(_Version):
    crc32: int
    state: msgspec.Raw


class StateFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.json"
        self._writing = threading.Lock()
        self._closed = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._folder = os.open(folder, os.O_RDONLY)
            if os.fstat(self._folder).st_mode & 0o077:
                os.fchmod(self._folder, 0o700)
        except OSError as error:
            raise UserError(
                f"cannot use the state folder {folder}: {error.strerror}. "
                "Run as root with that disk writable, or pass --kubelet-dir."
            ) from error

    def lock(self, stop: threading.Event) -> bool:
        """Wait until no other agent has the folder. Return False if told to stop first."""
        announced = False
        while True:
            try:
                fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if not announced:
                    log.warning("Another agent holds %s; waiting for it to stop.", self.path.parent)
                announced = True
            if stop.wait(0.1):
                return False

    def close(self) -> None:
        """The file is then the next agent's, so a call that is still under way must not write it."""
        with self._writing:
            self._closed = True
            os.close(self._folder)

    def load(self) -> State | None:
        """Return None if there is no state, or only a damaged one."""
        try:
            return decode(self.path.read_bytes(), self.path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}. Repair the disk.") from error
        except ValueError as error:
            log.error(
                "The state file %s is damaged (%s). Rebuilding it from the CDI specs and the checkpoint.",
                self.path,
                error,
            )
            return None

    def save(self, state: State) -> None:
        body = msgspec.json.encode(state)
        envelope = _Envelope(VERSION, zlib.crc32(body), msgspec.Raw(body))
        with self._writing:
            if self._closed:
                raise OSError(errno.ESHUTDOWN, "the agent is stopping")
            replace_file(self.path, msgspec.json.encode(envelope), durable=True)


def decode(data: bytes, source: object = "the state file") -> State:
    """Raise ValueError for damage."""
    try:
        version = msgspec.json.decode(data, type=_Version).version
        if version > VERSION:
            raise UserError(
                f"{source} has format {version}, from a newer release; this one reads format {VERSION}. "
                "It is left untouched. Run the newer release again."
            )
        envelope = msgspec.json.decode(data, type=_Envelope)
        if zlib.crc32(envelope.state) != envelope.crc32:
            raise ValueError("its checksum is wrong")
        return msgspec.json.decode(envelope.state, type=State)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def for_this_boot(state: State, paths: Paths) -> State:
    """Forget what a reboot has made untrue."""
    boot_id = files.boot_id(paths.host_root)
    if boot_id == state.boot_id:
        return state
    try:
        recorded = checkpoint.read(paths.checkpoint) is not None
    except checkpoint.DamagedCheckpoint:
        recorded = False
    # No container outlives a reboot, so a hold that the kubelet has lost protects nothing.
    records = tuple(record for record in state.records if recorded and not record.forgotten)
    return msgspec.structs.replace(
        state, boot_id=boot_id, kubelet_start=None, leavers=(), devices=(), memories={}, records=records
    )

"""Reads the kubelet's record of which container has which device IDs. We never write it."""

import functools
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from device_plugin.host.files import Stamp, stamp
from device_plugin.model.paths import Paths
from device_plugin.wire.deviceplugin.v1beta1 import api_pb2


class DamagedCheckpoint(Exception):
    pass


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """What one container has of one resource."""

    pod_uid: str
    container: str
    resource: str
    numa_nodes: dict[str, int | None]  # By device ID.
    # The saved Allocate answer, which the kubelet replays at every start of the container.
    nodes: frozenset[str] = frozenset()
    env: dict[str, str] = {}


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    entries: tuple[Entry, ...] = ()
    registered: dict[str, list[str]] = {}  # Each resource's healthy IDs.


class _Entry(msgspec.Struct):
    PodUID: str
    ContainerName: str
    ResourceName: str
    DeviceIDs: dict[int, list[str] | None] | None = None
    AllocResp: bytes | None = None


class _Data(msgspec.Struct):
    PodDeviceEntries: list[msgspec.Raw] | None = None
    RegisteredDevices: dict[str, list[str] | None] | None = None


class _File(msgspec.Struct):
    Data: _Data


def writer_start(paths: Paths, written: Stamp | None) -> int | None:
    """Return when the running kubelet started, if it is the one that wrote this version of the checkpoint."""
    socket = stamp(paths.kubelet_socket)
    return socket.mtime_ns if socket and written and socket.mtime_ns <= written.mtime_ns else None


def read(path: Path) -> Checkpoint | None:
    """Return None where the kubelet has written no checkpoint."""
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DamagedCheckpoint(error.strerror) from error


def parse(data: bytes) -> Checkpoint:
    try:
        found = msgspec.json.decode(data, type=_File).Data
        entries = tuple(_entry(bytes(saved)) for saved in found.PodDeviceEntries or ())
    except (msgspec.DecodeError, DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedCheckpoint(str(error)) from error
    registered = {resource: ids or [] for resource, ids in (found.RegisteredDevices or {}).items()}
    return Checkpoint(entries=entries, registered=registered)


@functools.lru_cache(maxsize=512)  # The kubelet rewrites the whole file to add one container.
def _entry(text: bytes) -> Entry:
    saved = msgspec.json.decode(text, type=_Entry)
    answer = api_pb2.ContainerAllocateResponse.FromString(saved.AllocResp or b"")
    by_node = saved.DeviceIDs or {}
    return Entry(
        pod_uid=saved.PodUID,
        container=saved.ContainerName,
        resource=saved.ResourceName,
        numa_nodes={id: None if node < 0 else node for node, ids in by_node.items() for id in ids or ()},
        nodes=frozenset(device.container_path for device in answer.devices),
        env=dict(answer.envs),
    )

"""Reads the toolkit's CDI specs, and checks them against the driver that runs now.

A spec ties a UUID to a minor, and minors change at a reboot or a reload. So a stale spec gives a wrong card.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
import yaml

from device_plugin.host import pci
from device_plugin.host.files import below, list_names
from device_plugin.host.nvidia import procfs
from device_plugin.model.paths import DRIVER

TOOLKIT_KIND = "nvidia.com/gpu"
_MAX_BYTES = 4 << 20  # A spec for 56 slices has a twentieth of this.
_OWN_NODE = re.compile(r"/dev/(?:nvidia|nvidia-caps/nvidia-cap)([0-9]+)$")
_VERSIONED = re.compile(r"/lib(?:cuda|nvidia-ml)\.so\.([0-9]+\.[0-9.]+)$")
_GPU_MAJOR = 195
_DYNAMIC_MAJORS = ("nvidia-uvm", "nvidia-caps")


class Need(msgspec.Struct, frozen=True):
    """What a spec must give for one UUID."""

    address: str
    binding: int | None  # Differs after a reload, which calls for a new look at the specs.
    nodes: frozenset[str]


class _Entry(msgspec.Struct, frozen=True, rename="camel"):
    """A device node, a mount or a hook."""

    path: str = ""
    host_path: str = ""
    major: int | None = None
    minor: int | None = None


class _Edits(msgspec.Struct, frozen=True, rename="camel"):
    device_nodes: tuple[_Entry, ...] | None = None
    mounts: tuple[_Entry, ...] | None = None
    hooks: tuple[_Entry, ...] | None = None


class _Device(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    container_edits: _Edits = _Edits()


class Spec(msgspec.Struct, frozen=True, rename="camel"):
    kind: str = ""
    devices: tuple[_Device, ...] = ()
    container_edits: _Edits = _Edits()


def spec_files(folder: Path) -> list[Path]:
    """The specs of this agent's claims come and go, and are not the toolkit's."""
    names = list_names(folder)
    return [folder / name for name in names if name.endswith((".json", ".yaml")) and DRIVER not in name]


def read_spec(path: Path) -> Spec:
    """A file that the runtime could not use either is an empty spec."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES)
        if b"nvidia" not in data:
            return Spec()
        return msgspec.convert(yaml.load(data, Loader=yaml.CSafeLoader), Spec)
    except (OSError, ValueError, yaml.YAMLError, msgspec.ValidationError):
        return Spec()


def served_by_toolkit(root: Path, folders: Iterable[Path], needs: Mapping[str, Need]) -> set[str]:
    """Resolve names as a runtime does: a later folder wins, and a name given twice in one is void."""
    served: set[str] = set()
    for folder in folders:
        specs = [spec for spec in map(read_spec, spec_files(folder)) if spec.kind == TOOLKIT_KIND]
        names = Counter(device.name for spec in specs for device in spec.devices)
        served -= names.keys()
        served |= {uuid for spec in specs for uuid in served_by(root, spec, needs) if names[uuid] == 1}
    return served


def served_by(root: Path, spec: Spec, needs: Mapping[str, Need]) -> set[str]:
    """Return the UUIDs for which the spec gives the right nodes and the running driver's libraries."""
    if not _is_current(root, spec.container_edits):
        return set()
    shared = spec.container_edits.device_nodes or ()
    return {
        device.name
        for device in spec.devices
        if device.name in needs
        and _is_current(root, device.container_edits)
        and _are_its_nodes(root, shared + (device.container_edits.device_nodes or ()), needs[device.name])
    }


def _is_current(root: Path, edits: _Edits) -> bool:
    files = [entry.host_path or entry.path for entry in (*(edits.mounts or ()), *(edits.hooks or ()))]
    versions = {match[1] for file in files if (match := _VERSIONED.search(file))}
    running = procfs.driver_version(root)
    if running and versions - {running}:
        return False
    majors = procfs.majors(root)
    for node in edits.device_nodes or ():
        for name in _DYNAMIC_MAJORS:
            is_its = node.path.startswith(f"/dev/{name}") and "imex" not in node.path
            if is_its and node.major and node.major != majors.get(name, node.major):
                return False
    return all(os.path.exists(below(root, file)) for file in files)


def _are_its_nodes(root: Path, nodes: Iterable[_Entry], need: Need) -> bool:
    given = set()
    for node in nodes:
        for match in filter(None, map(_OWN_NODE.search, (node.path, node.host_path))):
            given.add(match[0])
            if node.major == _GPU_MAJOR and (node.minor or 0) != int(match[1]):
                return False
        drm = f"{pci.folder_of(root, need.address)}/drm/{os.path.basename(node.path)}"
        if node.path.startswith("/dev/dri/") and not os.path.exists(drm):
            return False
    return given == need.nodes

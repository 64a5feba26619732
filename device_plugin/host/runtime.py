"""Reads how the container runtime is set up."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from device_plugin.host import files, processes

_CONTAINERD = "/etc/containerd/config.toml"
_CRI_SECTIONS = ("io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")  # Before 2.0, and from it.
_TOOLKIT_CONFIGS = (
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",  # The GPU Operator's.
    "/etc/nvidia-container-runtime/config.toml",
)

Table = dict[str, Any]


class Runtime(msgspec.Struct, frozen=True, kw_only=True):
    config_file: str | None = None  # None: there is none that can be read.
    config_version: int | None = None  # 3 needs containerd 2.
    cdi: bool | None = None  # None: the config leaves it to the runtime's default.
    default_runtime: str | None = None  # Its name, and its program where the config gives one.
    nvidia_trusts_variable: bool = True  # Any container may choose GPUs with NVIDIA_VISIBLE_DEVICES.


def read_runtime(root: Path) -> Runtime:
    toolkit = next(filter(None, (_read(root, path) for path in _TOOLKIT_CONFIGS)), {})
    trusts = toolkit.get("accept-nvidia-visible-devices-envvar-when-unprivileged") is not False
    found = _containerd(root) if processes.flags_of(root, "crio") is None else _crio(root)
    return msgspec.structs.replace(found, nvidia_trusts_variable=trusts)


def _containerd(root: Path) -> Runtime:
    flags = processes.flags_of(root, "containerd") or {}
    path = flags.get("--config") or flags.get("-c") or _CONTAINERD
    if not (main := _read(root, path)):
        return Runtime()
    imports = main.get("imports")
    patterns = [Path(path).parent / str(each) for each in imports] if isinstance(imports, list) else []
    layers = [main, *(layer for pattern in patterns for layer in _read_all(root, pattern))]
    sections = [_dig([layer], "plugins", name) for layer in layers for name in _CRI_SECTIONS]
    name = _dig(sections, "containerd", "default_runtime_name")
    program = _dig(sections, "containerd", "runtimes", str(name), "options", "BinaryName")
    cdi, version = _dig(sections, "enable_cdi"), main.get("version")
    return Runtime(
        config_file=path,
        config_version=version if isinstance(version, int) else None,
        cdi=cdi if isinstance(cdi, bool) else None,
        default_runtime=f"{name} ({program})" if program else str(name or "runc"),
    )


def _crio(root: Path) -> Runtime:
    layers = [_read(root, "/etc/crio/crio.conf"), *_read_all(root, Path("/etc/crio/crio.conf.d/*"))]
    name = _dig(layers, "crio", "runtime", "default_runtime")
    return Runtime(
        config_file="/etc/crio/crio.conf.d",
        cdi=True,  # CRI-O has no switch for it.
        default_runtime=str(name or "the built-in one"),
    )


def _read_all(root: Path, pattern: Path) -> Iterator[Table]:
    for name in files.list_names(files.below(root, pattern.parent)):
        if pattern.name and Path(name).match(pattern.name):
            yield _read(root, pattern.parent / name)


def _read(root: Path, path: Path | str) -> Table:
    try:
        return tomllib.loads(files.read_text(files.below(root, path)) or "")
    except (tomllib.TOMLDecodeError, RecursionError):
        return {}


def _dig(layers: list[Any], *keys: str) -> Any:
    """Return the value from the last layer that has it."""
    for value in reversed(layers):
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None

"""Reads how the kubelet is set up, and which pods it still has."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from device_plugin.host import files, processes
from device_plugin.model.cpus import parse_list
from device_plugin.model.paths import Paths

_POD_CGROUP = re.compile(r"(?:kubepods(?:-[a-z]+)?-)?pod([-_\w]+)(?:\.slice)?")  # By cgroupfs or systemd.
_FLAGS = {
    "--topology-manager-policy": "topologyManagerPolicy",
    "--topology-manager-scope": "topologyManagerScope",
    "--reserved-cpus": "reservedSystemCPUs",
}


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """None: neither the kubelet's command line nor its config file could be read."""

    topology_policy: str | None = None
    topology_scope: str | None = None
    reserved_cpus: frozenset[int] | None = None


class _CpuManagerState(msgspec.Struct):
    policyName: str


class _ClaimsFile(msgspec.Struct):
    Data: str  # JSON once more.


class _PreparedClaim(msgspec.Struct):
    DriverState: dict[str, msgspec.Raw] | None = None


class _PreparedClaims(msgspec.Struct):
    ClaimInfoStateList: list[_PreparedClaim] | None = None


def is_in_pod() -> bool:
    """The kubelet gives every container the API server's address."""
    return "KUBERNETES_SERVICE_HOST" in os.environ


def default_node_name() -> str:
    """Return what a kubelet with no --hostname-override calls its node."""
    return os.uname().nodename.lower()


def drivers_with_claims(paths: Paths) -> set[str]:
    """Return the DRA drivers of the claims that the kubelet has yet to unprepare."""
    try:
        data = msgspec.json.decode(
            (paths.kubelet_dir / "dra_manager_state").read_bytes(), type=_ClaimsFile
        ).Data
        claims = msgspec.json.decode(data, type=_PreparedClaims).ClaimInfoStateList or ()
    except (OSError, ValueError, msgspec.DecodeError):
        return set()
    return {driver for claim in claims for driver in claim.DriverState or ()}


def pod_folders(paths: Paths) -> frozenset[str] | None:
    """Return the UIDs of the pods that have a folder, or None if the kubelet's folder shows nothing."""
    try:
        return frozenset(os.listdir(paths.kubelet_dir / "pods"))
    except OSError:
        return None


def pods_with_cgroups(root: Path) -> frozenset[str] | None:
    """Return the UIDs of the pods that may have processes, or None if the host shows no pod's cgroup.

    The kubelet removes a finished pod's cgroup, while its folder stays until the pod is deleted.
    """
    cgroups = root / "sys/fs/cgroup"
    tops = [*cgroups.glob("kubepods*/"), *cgroups.glob("cpu/kubepods*/")]  # Version 2, and version 1.
    groups = (group.name for top in tops for depth in ("*/", "*/*/") for group in top.glob(depth))
    uids = (match[1].replace("_", "-") for name in groups if (match := _POD_CGROUP.fullmatch(name)))
    return frozenset(uids) if tops else None


def cpu_manager_policy(paths: Paths) -> str | None:
    text = files.read_text(paths.kubelet_dir / "cpu_manager_state")
    try:
        return msgspec.json.decode(text, type=_CpuManagerState).policyName if text else None
    except msgspec.DecodeError:
        return None


def read_settings(paths: Paths) -> Settings:
    """Layer the config file, its drop-ins and the flags, as the kubelet does."""
    flags = processes.flags_of(paths.host_root, "kubelet")
    layers = [_read_config(file) for file in _config_files(paths, flags or {})]
    if flags is None and not any(layers):
        return Settings()
    values = {key: value for layer in layers for key, value in layer.items() if isinstance(value, str)}
    values |= {key: flags[flag] for flag, key in _FLAGS.items() if flags and flag in flags}
    try:
        reserved = parse_list(values.get("reservedSystemCPUs", ""))
    except ValueError:  # The kubelet does not start with such a list.
        reserved = frozenset()
    return Settings(
        topology_policy=values.get("topologyManagerPolicy") or "none",
        topology_scope=values.get("topologyManagerScope") or "container",
        reserved_cpus=reserved or None,
    )


def _config_files(paths: Paths, flags: dict[str, str]) -> Iterator[Path]:
    if "--config" in flags:
        yield files.below(paths.host_root, flags["--config"])
    elif not flags:
        yield paths.kubelet_dir / "config.yaml"  # Where kubeadm puts it.
    if "--config-dir" in flags:
        yield from sorted(files.below(paths.host_root, flags["--config-dir"]).rglob("*.conf"))


def _read_config(path: Path) -> dict[str, object]:
    text = files.read_text(path)
    if not text:
        return {}
    import yaml  # An agent with no config never needs it.

    try:
        found = yaml.load(text, Loader=yaml.CBaseLoader)
    except yaml.YAMLError:
        return {}
    return found if isinstance(found, dict) else {}

"""Finds a CDI name for each GPU and slice: in the toolkit's spec, or else in one made with nvidia-ctk."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from device_plugin.host.atomic import replace_file
from device_plugin.host.files import below
from device_plugin.host.nvidia import specs

VENDOR = "nvidia.numa"  # Not the toolkit's, so that no name is ever defined twice.
OWN_FILE = f"{VENDOR}.json"
GENERATE_SECONDS = 60.0  # It starts NVML, which may have to set every card up.
_PROGRAM_FOLDERS = ("/usr/local/nvidia/toolkit", "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin")
_SEARCH_PATH = (*_PROGRAM_FOLDERS, "/sbin", "/bin")
_ENVIRONMENT = {
    "PATH": ":".join(_SEARCH_PATH),
    # Group IDs would raise the spec to CDI 0.7, which older runtimes refuse. Older toolkits ignore this.
    "NVIDIA_CTK_CDI_GENERATE_FEATURE_FLAGS": "no-additional-gids-for-device-nodes",
}
# Code between fork and exec is unsafe beside threads, so a fresh interpreter does the chroot.
_CHROOT = "import os, sys; os.chroot(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"


class Names(msgspec.Struct, frozen=True):
    by_uuid: dict[str, str] = {}
    problem: str | None = None  # Why some have none.


class _Failure(Exception):
    pass


def spec_folders(root: Path, cdi_dir: Path) -> tuple[Path, Path]:
    return below(root, "/etc/cdi"), cdi_dir


def find_names(
    root: Path, cdi_dir: Path, driver_root: str | None, needs: Mapping[str, specs.Need], *, write: bool
) -> Names:
    """May take as long as nvidia-ctk does."""
    path = cdi_dir / OWN_FILE
    theirs = specs.served_by_toolkit(root, spec_folders(root, cdi_dir), needs)
    spec = specs.read_spec(path)
    ours = specs.served_by(root, spec, needs)
    problem = "the agent has not made one yet" if _find_program(root, "nvidia-ctk") else None
    # Once made, our spec is kept whole: the kubelet gives its names again when a container restarts.
    missing = needs.keys() - ours - (set() if spec.devices else theirs)
    if write:
        try:
            if len(ours) < len(spec.devices):
                _keep_only(path, path.read_bytes(), ours)
            if missing and problem:
                data = _generate(root, driver_root or "/", cdi_dir)
                made = specs.served_by(root, msgspec.json.decode(data, type=specs.Spec), needs)
                problem = "what nvidia-ctk makes does not agree with the running driver"
                if made > ours:
                    _keep_only(path, data, made)
                    ours = made
        except (_Failure, OSError, msgspec.DecodeError) as error:
            problem = f"making one failed: {error}"
    names = {uuid: f"{VENDOR}/gpu={uuid}" for uuid in ours}
    names |= {uuid: f"{specs.TOOLKIT_KIND}={uuid}" for uuid in theirs}
    return Names(names, None if len(names) == len(needs) else problem or "the host has no nvidia-ctk")


def in_host(root: Path, command: list[str]) -> list[str]:
    """Wrap a command so that it runs in the host's root, and the paths that it finds are the host's."""
    return command if root == Path("/") else [sys.executable, "-I", "-c", _CHROOT, str(root), *command]


def _keep_only(path: Path, data: bytes, uuids: set[str]) -> None:
    document: dict[str, Any] = msgspec.json.decode(data)
    document["devices"] = [device for device in document.get("devices", ()) if device["name"] in uuids]
    if document["devices"]:
        replace_file(path, msgspec.json.encode(document), mode=0o644)
    else:
        path.unlink(missing_ok=True)  # A spec with no device is invalid.


def _find_program(root: Path, name: str) -> str | None:
    paths = (f"{folder}/{name}" for folder in _SEARCH_PATH)
    return next((path for path in paths if os.path.isfile(below(root, path))), None)


def _generate(root: Path, driver_root: str, cdi_dir: Path) -> bytes:
    program = _find_program(root, "nvidia-ctk") or "nvidia-ctk"
    command = [program, "cdi", "generate", "--format=json", f"--vendor={VENDOR}"]
    command += ["--device-name-strategy=uuid", f"--driver-root={driver_root}"]
    # Older toolkits have no hook program of their own, and newer ones still take this flag.
    command += [f"--nvidia-ctk-path={_find_program(root, 'nvidia-cdi-hook') or program}"]
    if driver_root != "/" and not os.path.exists(below(root, f"{driver_root}/dev/nvidiactl")):
        command += ["--dev-root=/"]
    cdi_dir.mkdir(parents=True, exist_ok=True)
    try:
        # It needs a temporary file even to write to stdout, and the host's root is read-only here.
        # chroot keeps the working folder, so a relative path still leads to a folder of ours.
        with tempfile.TemporaryDirectory(prefix=".nvidia-ctk-", dir=cdi_dir) as scratch:
            result = subprocess.run(
                in_host(root.absolute(), command),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd=cdi_dir,
                env=_ENVIRONMENT | {"TMPDIR": os.path.basename(scratch)},
                timeout=GENERATE_SECONDS,
            )
    except subprocess.TimeoutExpired:
        raise _Failure(f"{program} did not finish in {GENERATE_SECONDS:.0f} s") from None
    if result.returncode:
        last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        # Its log lines start with the time, which would make each failure look new.
        raise _Failure(f"{program}: {last_line.rpartition(' msg=')[2][:300] or result.returncode}")
    return result.stdout

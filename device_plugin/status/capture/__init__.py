"""Saves a host's facts: whatever the real discovery and health code looks at, less what names the machine."""

import contextlib
import functools
from pathlib import Path

import msgspec
from msgspec.structs import replace

from device_plugin.config.schema import Config, Pool
from device_plugin.host import archive
from device_plugin.host.multipath import default_next_hops
from device_plugin.host.scan import read_host
from device_plugin.model.device import Device
from device_plugin.model.host import Host
from device_plugin.model.nvidia import NvidiaReport
from device_plugin.node.guard import Guard
from device_plugin.node.inventory import inventory
from device_plugin.status.capture.recorder import Recorder
from device_plugin.status.capture.redaction import redact
from device_plugin.vendors import FAMILIES

HEALTH_SECONDS = 5.0  # A broken card may never answer, and is just what a report is about.
_EVERY_NIC = Pool(resource="capture.numa/nic", family="nic")  # Some NICs are read only if a pool wants them.


def capture(root: Path, config: Config, nvidia: NvidiaReport) -> bytes:
    root = root.resolve()
    with Recorder(root) as recorder:
        for each in (config, replace(config, pools=(*config.pools, _EVERY_NIC), ignore_families=())):
            host = read_host(root, each, nvidia=nvidia)
            devices = inventory(host, each).devices
        _look_at_health(host, devices)
    entries = recorder.entries()
    entries.setdefault("sys", None)
    # procfs shows one hop of a multipath default route, and a capture has no kernel to ask for the others.
    if hops := default_next_hops(root):
        lines = "".join(f"\n{name}\t00000000\t00000000\t0001\t0\t0\t0\t00000000" for name in sorted(hops))
        for name, entry in entries.items():
            if name.endswith("/net/route") and isinstance(entry, bytes):
                entries[name] = entry.rstrip() + lines.encode()
    if nvidia != NvidiaReport():
        entries[archive.NVIDIA_FILE] = msgspec.json.encode(nvidia)
    return archive.pack(redact(entries))


def _look_at_health(host: Host, devices: tuple[Device, ...]) -> None:
    def look(device: Device) -> None:
        with contextlib.suppress(OSError):
            FAMILIES[device.family].health(host, device, {})

    looks = {device.key: functools.partial(look, device) for device in devices if not device.unusable}
    Guard[None](HEALTH_SECONDS).run(looks)

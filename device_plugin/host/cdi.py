"""Renders grants as a CDI spec."""

from collections.abc import Mapping

import msgspec

from device_plugin.model.grant import Grant

VERSION = "0.5.0"  # The newest that containerd 1.7.0 reads.


def render(kind: str, devices: Mapping[str, Grant]) -> bytes:
    """The runtime refuses a whole spec in which one device has no edits."""
    spec = [{"name": name, "containerEdits": _edits(grant)} for name, grant in devices.items()]
    return msgspec.json.format(msgspec.json.encode({"cdiVersion": VERSION, "kind": kind, "devices": spec}))


def _edits(grant: Grant) -> dict[str, object]:
    edits = {
        "env": [f"{name}={value}" for name, value in grant.env.items()],
        "deviceNodes": [{"path": n.path, "hostPath": n.host_path, "permissions": "rw"} for n in grant.nodes],
        "mounts": [
            {"containerPath": m.path, "hostPath": m.host_path, "type": "bind", "options": ["bind", "ro"]}
            for m in grant.mounts
        ],
        "hooks": [{"hookName": h.stage, "path": h.path, "args": h.args, "env": h.env} for h in grant.hooks],
    }
    return {name: value for name, value in edits.items() if value}

"""Renders grants as a CDI spec."""

from collections.abc import Mapping

import msgspec

from device_plugin.model.grant import DeviceNode, Grant

VERSION = "0.5.0"  # The newest that containerd 1.7.0 reads.


def render(kind: str, devices: Mapping[str, Grant], common: Grant | None = None) -> bytes:
    """The runtime refuses a whole spec in which one device has no edits.

    `common` is applied once to a container that has any of the devices.
    """
    listed = [{"name": name, "containerEdits": _edits(grant)} for name, grant in devices.items()]
    spec: dict[str, object] = {"cdiVersion": VERSION, "kind": kind, "devices": listed}
    if common and (edits := _edits(common)):
        spec["containerEdits"] = edits
    return msgspec.json.format(msgspec.json.encode(spec))


def _node(node: DeviceNode) -> dict[str, object]:
    if node.numbers:
        major, minor = node.numbers
        return {"path": node.path, "type": "c", "major": major, "minor": minor, "permissions": "rw"}
    return {"path": node.path, "hostPath": node.host_path, "permissions": "rw"}


def _edits(grant: Grant) -> dict[str, object]:
    edits = {
        "env": [f"{name}={value}" for name, value in grant.env.items()],
        "deviceNodes": [_node(node) for node in grant.nodes],
        "mounts": [
            {"containerPath": m.path, "hostPath": m.host_path, "type": "bind", "options": ["bind", "ro"]}
            for m in grant.mounts
        ],
        "hooks": [{"hookName": h.stage, "path": h.path, "args": h.args, "env": h.env} for h in grant.hooks],
    }
    return {name: value for name, value in edits.items() if value}

"""What a container gets with its devices. Both APIs render the same grant."""

from collections.abc import Iterable
from operator import attrgetter
from typing import TypeVar

import msgspec

T = TypeVar("T")


class DeviceNode(msgspec.Struct, frozen=True):
    path: str  # In the container.
    host_path: str  # As the runtime sees it: never below --host-root.
    numbers: tuple[int, int] | None = None  # Major and minor of a node that the host lacks. CDI only.


class Mount(msgspec.Struct, frozen=True):
    """A read-only bind mount."""

    path: str
    host_path: str


class Hook(msgspec.Struct, frozen=True):
    """An OCI hook, which only CDI can pass on."""

    stage: str
    path: str
    args: tuple[str, ...] = ()
    env: tuple[str, ...] = ()


class Variable(msgspec.Struct, frozen=True):
    """One item of a comma-separated variable."""

    name: str
    item: str  # Empty: unknown. The variable is then left out, since a shorter list would mislead.
    json_object: bool = False  # The item is a member of a JSON object, so the list goes in braces.


class Grant(msgspec.Struct, frozen=True, kw_only=True):
    order: int = 0  # Its place in every list, so that the lists of several variables line up.
    nodes: tuple[DeviceNode, ...] = ()
    variables: tuple[Variable, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[Hook, ...] = ()
    cdi_devices: tuple[str, ...] = ()  # Devices in specs that others wrote, such as NVIDIA's toolkit.
    device_info: dict[str, str] = {}  # The `pci` part of the file that Multus reads.

    @property
    def env(self) -> dict[str, str]:
        lists: dict[str, list[str]] = {}
        for variable in self.variables:
            lists.setdefault(variable.name, []).append(variable.item)
        env = {name: ",".join(items) for name, items in lists.items() if all(items)}
        for name in {variable.name for variable in self.variables if variable.json_object}:
            env[name] = f"{{{env[name]}}}"
        return env


def merge(grants: Iterable[Grant]) -> Grant:
    """Join single devices' grants into one container's, in order and with nothing twice."""
    nodes: list[DeviceNode] = []
    variables: list[Variable] = []
    mounts: list[Mount] = []
    hooks: list[Hook] = []
    cdi_devices: list[str] = []
    for grant in sorted(grants, key=attrgetter("order")):
        nodes += grant.nodes
        variables += grant.variables
        mounts += grant.mounts
        hooks += grant.hooks
        cdi_devices += grant.cdi_devices
    return Grant(
        nodes=_once(nodes),
        variables=_once(variables),
        mounts=_once(mounts),
        hooks=_once(hooks),
        cdi_devices=_once(cdi_devices),
    )


def plain_nodes(*paths: str) -> tuple[DeviceNode, ...]:
    """Return nodes that have the same path in the container as on the host."""
    return tuple(DeviceNode(path, path) for path in paths)


def _once(items: list[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))

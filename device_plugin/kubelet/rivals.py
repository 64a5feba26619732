"""Finds other device plugins and DRA drivers that serve our families on this node.

A rival's own ListAndWatch is never called: most plugins hand each health event to just one stream,
so a second one would steal from the kubelet's.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import grpc
import msgspec

from device_plugin.host import checkpoint, files, sockets
from device_plugin.kubelet.endpoint import SOCKET_PREFIX
from device_plugin.model.inventory import Inventory
from device_plugin.model.paths import DRIVER, Paths
from device_plugin.node.catalogue import Catalogue
from device_plugin.vendors import FAMILIES

ASK_SECONDS = 1  # What the kubelet allows for GetInfo.
SETTLE_SECONDS = 10  # A plugin with a new socket has yet to register and send its list.
GONE_SECONDS = 5  # A rival that is only restarting, with or without the kubelet, is back by then.


class Rival(msgspec.Struct, frozen=True):
    family: str
    name: str
    resources: frozenset[str] | None  # The names that it has at the kubelet. None: unknown.


class Rivals:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._seen: object = None
        self._changed_at = 0.0
        self._found: list[Rival] = []
        self._last_seen: dict[Rival, float] = {}

    def look(self, inventory: Inventory, streamed: Mapping[str, Collection[str]], now: float) -> list[Rival]:
        """`streamed` has the IDs that we have listed, for each resource that the kubelet hears from us."""
        live = {
            path: sockets.identity(path) for path in self._foreign_sockets() if sockets.is_listening(path)
        }
        seen = live, len(inventory.devices)
        if seen != self._seen:
            self._seen, self._changed_at = seen, now
        if now - self._changed_at < SETTLE_SECONDS:
            self._found = self._identify(live, Catalogue(inventory), streamed) if live else []
        self._last_seen |= dict.fromkeys(self._found, now)
        self._last_seen = {rival: at for rival, at in self._last_seen.items() if now - at < GONE_SECONDS}
        return list(self._last_seen)

    def _foreign_sockets(self) -> list[Path]:
        return [
            folder / name
            for folder in (self._paths.device_plugin_dir, self._paths.registry_dir)
            for name in files.list_names(folder)
            if not name.startswith((SOCKET_PREFIX, DRIVER, "kubelet", "."))
        ]

    def _identify(
        self, live: Collection[Path], catalogue: Catalogue, streamed: Mapping[str, Collection[str]]
    ) -> list[Rival]:
        found = []
        dialled = [path for path in live if path.parent == self._paths.device_plugin_dir]
        for path in set(live).difference(dialled):
            kind, name = _registered_as(path)
            if kind == "DRAPlugin":
                found += [Rival(family, f"the DRA driver {name}", frozenset()) for family in _named_by(name)]
            elif kind == "DevicePlugin":
                dialled.append(path)
        for resource, ids in self._served_resources(catalogue).items() if dialled else ():
            if not set(ids) <= set(streamed.get(resource, ())):
                devices = [catalogue.named(id) for id in ids]
                devices += [offer.device for offer in catalogue.pools.get(resource, {}).values()]
                families = {device.family for device in devices if device} | _named_by(resource)
                found += [
                    Rival(each, f"another plugin for {resource}", frozenset([resource])) for each in families
                ]
        known = {rival.family for rival in found}
        for path in dialled:
            found += [
                Rival(family, f"the plugin at {path.name}", None) for family in _named_by(path.name) - known
            ]
        present = {device.family for device in catalogue.devices.values()}
        return [rival for rival in found if rival.family in present]

    def _served_resources(self, catalogue: Catalogue) -> dict[str, list[str]]:
        """The kubelet counts a device as allocatable only while its plugin is connected."""
        from device_plugin.wire.podresources.v1 import api_pb2, api_pb2_grpc

        served: dict[str, list[str]] = {}
        try:
            with sockets.channel(self._paths.kubelet_dir / "pod-resources/kubelet.sock") as channel:
                lister = api_pb2_grpc.PodResourcesListerStub(channel)
                answer = lister.GetAllocatableResources(
                    api_pb2.AllocatableResourcesRequest(), timeout=ASK_SECONDS
                )
        except grpc.RpcError:
            return self._last_recorded(catalogue)
        for devices in answer.devices:
            served.setdefault(devices.resource_name, []).extend(devices.device_ids)
        return served

    def _last_recorded(self, catalogue: Catalogue) -> dict[str, list[str]]:
        """The checkpoint keeps a list after its plugin has gone, so IDs that may be ours are left out."""
        try:
            recorded = checkpoint.read(self._paths.checkpoint)
        except checkpoint.DamagedCheckpoint:
            return {}
        if recorded is None:
            return {}
        held = {id for entry in recorded.entries for id in entry.numa_nodes}
        return {
            resource: [id for id in ids if id not in held and not catalogue.named(id)]
            for resource, ids in recorded.registered.items()
        }


def _named_by(name: str) -> set[str]:
    return {family for family, module in FAMILIES.items() if re.fullmatch(module.RIVALS, name)}


def _registered_as(path: Path) -> tuple[str, str]:
    from device_plugin.wire.pluginregistration.v1 import api_pb2, api_pb2_grpc

    try:
        with sockets.channel(path) as channel:
            info = api_pb2_grpc.RegistrationStub(channel).GetInfo(api_pb2.InfoRequest(), timeout=ASK_SECONDS)
    except grpc.RpcError:
        return "", ""
    return info.type, info.name

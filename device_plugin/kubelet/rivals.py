"""Finds other device plugins and DRA drivers that serve our families on this node.

A rival's own ListAndWatch is never called: most plugins hand each health event to just one stream,
so a second one would steal from the kubelet's.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import grpc
import msgspec

from device_plugin.host import checkpoint, files, kubelet, sockets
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
    own_ids: bool = False  # It calls the devices otherwise than we do.
    socket: Path | None = None  # Where it has named its resource itself.

    @property
    def is_dra_driver(self) -> bool:
        return self.resources == frozenset()


class Rivals:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._seen: object = None
        self._changed_at = 0.0
        self._found: list[Rival] = []
        self._last_seen: dict[Rival, float] = {}
        self._live: dict[Path, files.Stamp | None] = {}  # Other plugins' sockets that listen.
        self._cut_off: dict[Path, files.Stamp | None] = {}  # Those of them that the kubelet has left.

    def look(self, inventory: Inventory, streamed: Mapping[str, Collection[str]], now: float) -> list[Rival]:
        """`streamed` has the IDs that we have listed, for each resource that the kubelet hears from us."""
        self._live = {
            path: files.stamp(path) for path in self._foreign_sockets() if sockets.is_listening(path)
        }
        drivers = kubelet.drivers_with_claims(self._paths) - {DRIVER}
        seen = self._live, len(inventory.devices), drivers
        if seen != self._seen:
            self._seen, self._changed_at = seen, now
        if now - self._changed_at < SETTLE_SECONDS:
            found = self._identify(Catalogue(inventory), streamed) if self._live else []
            # A driver's claims outlive it, and no ledger of ours has them.
            found[:0] = [
                Rival(family, f"the DRA driver {driver}, or a pod with one of its claims,", frozenset())
                for driver in drivers
                for family in _named_by(driver)
            ]
            present = {device.family for device in inventory.devices}
            self._found = [rival for rival in found if rival.family in present]
        self._last_seen |= dict.fromkeys(self._found, now)
        self._last_seen = {rival: at for rival, at in self._last_seen.items() if now - at < GONE_SECONDS}
        return list(self._last_seen)

    def steady_for(self, now: float) -> float:
        """Return the seconds since a plugin last came or went."""
        return now - self._changed_at

    def overrule(self, family: str) -> list[Rival]:
        """Forget the family's other device plugin, whose name we take back. Return the rivals left."""
        its = {rival.socket for rival in self._found if rival.family == family}
        self._cut_off |= {
            path: mark for path, mark in self._live.items() if path in its or family in _named_by(path.name)
        }
        self._found = [r for r in self._found if r.family != family or r.is_dra_driver]
        self._last_seen = {
            r: at for r, at in self._last_seen.items() if r.family != family or r in self._found
        }
        return list(self._last_seen)

    def _foreign_sockets(self) -> list[Path]:
        return [
            folder / name
            for folder in (self._paths.device_plugin_dir, self._paths.registry_dir)
            for name in files.list_names(folder)
            if not name.startswith((SOCKET_PREFIX, DRIVER, "kubelet", "."))
        ]

    def _identify(self, catalogue: Catalogue, streamed: Mapping[str, Collection[str]]) -> list[Rival]:
        """Ask each socket in the registry, then the kubelet, and last go by the sockets' names."""
        found = []
        plugins = [path for path in self._live if path.parent == self._paths.device_plugin_dir]
        for path in set(self._live).difference(plugins):
            kind, name = _registered_as(path)
            if kind == "DRAPlugin":
                found += [Rival(family, f"the DRA driver {name}", frozenset()) for family in _named_by(name)]
            elif kind == "DevicePlugin":
                plugins.append(path)
                # With our IDs under our name, as the SR-IOV plugin has, its list would pass for ours.
                pool = {} if self._is_cut_off(path) else catalogue.pools.get(name, {})
                families = {offer.device.family for offer in pool.values()}
                found += [_plugin_for(name, family, socket=path) for family in families]
        if plugins:
            found += self._with_other_lists(catalogue, streamed)
        known = {rival.family for rival in found}
        return found + [
            Rival(family, f"the plugin at {path.name}", None)
            for path in plugins
            if not self._is_cut_off(path)
            for family in _named_by(path.name) - known
        ]

    def _is_cut_off(self, path: Path) -> bool:
        return self._cut_off.get(path) == self._live[path]

    def _with_other_lists(self, catalogue: Catalogue, streamed: Mapping[str, Collection[str]]) -> list[Rival]:
        """A resource for which the kubelet has an ID that we did not list is another plugin's."""
        found = []
        for resource, ids in self._served_resources(catalogue).items():
            if not set(ids) <= set(streamed.get(resource, ())):
                devices = [catalogue.named(id) for id in ids]
                own_ids = not any(devices)
                devices += [offer.device for offer in catalogue.pools.get(resource, {}).values()]
                families = {device.family for device in devices if device} | _named_by(resource)
                found += [_plugin_for(resource, family, own_ids) for family in families]
        return found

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


def _plugin_for(resource: str, family: str, own_ids: bool = False, socket: Path | None = None) -> Rival:
    return Rival(family, f"another plugin for {resource}", frozenset([resource]), own_ids, socket)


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

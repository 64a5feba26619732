"""Turns a snapshot into the report that operators see."""

from collections.abc import Iterator

from device_plugin import __version__
from device_plugin.host import files
from device_plugin.model.cpus import format_list
from device_plugin.model.device import Device
from device_plugin.model.holds import Hold
from device_plugin.model.inventory import Offer
from device_plugin.model.paths import Paths
from device_plugin.model.report import (
    ContainerReport,
    CpuReport,
    DeviceReport,
    Holder,
    PodName,
    Report,
    State,
)
from device_plugin.node import alignment
from device_plugin.node.snapshot import Snapshot
from device_plugin.node.view import HoldIndex


def report(snapshot: Snapshot, paths: Paths) -> Report:
    names = _PodNames(snapshot, paths)
    holds = HoldIndex(snapshot.holds)
    offers = snapshot.inventory.offers_by_key
    containers = [
        ContainerReport(
            pod=names[each.pod_uid],
            container=each.name,
            cards=tuple(card.key for card in each.cards),
            nics=tuple(nic.key for nic in each.nics),
            cpus=format_list(each.cpus),
            aligned=each.aligned,
            problems=each.problems,
        )
        for each in alignment.containers(snapshot)
    ]
    return Report(
        version=__version__,
        host_root=str(paths.host_root.absolute()),
        host_identity=host_identity(paths),
        api=snapshot.config.api,
        devices=tuple(
            _device(snapshot, device, offers.get(device.key), holds, names)
            for device in snapshot.inventory.devices
        ),
        containers=tuple(sorted(containers, key=lambda each: (str(each.pod), each.container or ""))),
        cpus=CpuReport(
            enabled=snapshot.config.cpu.enabled,
            blocker=snapshot.cpus.blocker,
            reserved=format_list(snapshot.cpus.reserved),
            exclusive=format_list(snapshot.cpus.exclusive),
            shared=format_list(snapshot.cpus.shared),
        ),
        standby=snapshot.standby,
        notices=snapshot.notices,
    )


def host_identity(paths: Paths) -> tuple[int, int] | None:
    try:
        status = (paths.host_root / "sys").stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class _PodNames(dict[str, PodName]):
    """By UID. What the API server has not told us, the names of the kubelet's log folders may."""

    def __init__(self, snapshot: Snapshot, paths: Paths) -> None:
        for folder in files.list_names(files.below(paths.host_root, "/var/log/pods")):
            match folder.split("_"):
                case [namespace, name, uid] if folder.isascii():
                    self[uid] = PodName(uid=uid, namespace=namespace, name=name)
        for uid, pod in snapshot.pods.items():
            self[uid] = PodName(uid=uid, namespace=pod.namespace, name=pod.name)

    def __missing__(self, uid: str) -> PodName:
        return PodName(uid=uid)


def _device(
    snapshot: Snapshot, device: Device, offer: Offer | None, holds: HoldIndex, names: _PodNames
) -> DeviceReport:
    state, reason = _state(snapshot, device, offer)
    ids = offer.ids if offer else ()
    free = sum(not holds.against(device.key, offer.replica(id)) for id in ids) if offer else 0
    holders = (
        holder for hold in holds.against(device.key, None) for holder in _holders(snapshot, hold, names)
    )
    return DeviceReport(
        key=device.key,
        id=device.id,
        address=device.address,
        kind=device.kind,
        model=device.model,
        numa_node=device.location.numa_node,
        resource=offer.resource if offer else None,
        state=state,
        reason=reason,
        replicas=len(ids),
        free=free if state == "healthy" else 0,
        holders=tuple(dict.fromkeys(holders)),
    )


def _state(snapshot: Snapshot, device: Device, offer: Offer | None) -> tuple[State, str | None]:
    inventory = snapshot.inventory
    if fault := snapshot.faults.get(device.key) or inventory.absent.get(device.key):
        return "unhealthy", fault
    if offer is None:
        return "not-offered", inventory.not_offered.get(device.key)
    if device.key in inventory.cordoned:
        return "cordoned", "the config's cordon list names it"
    if device.family in snapshot.standby:
        return "standby", f"{snapshot.standby[device.family]} serves it"
    return "healthy", None


def _holders(snapshot: Snapshot, hold: Hold, names: _PodNames) -> Iterator[Holder]:
    claim = f"{hold.claim.namespace}/{hold.claim.name}" if hold.claim else None
    if not hold.pod_uids:
        yield Holder(pod=None, container=None, api=hold.api, claim=claim)
    for uid in hold.pod_uids:
        for container in alignment.users_of(snapshot, hold, uid):
            yield Holder(pod=names[uid], container=container, api=hold.api, claim=claim)

"""The node in an operator's terms. `status`, `doctor`, the picture and the metrics all show this."""

from typing import Literal

import msgspec

State = Literal["healthy", "unhealthy", "cordoned", "standby", "not-offered"]


class Value(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class PodName(Value, frozen=True, kw_only=True):
    uid: str
    namespace: str | None = None
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid


class Holder(Value, frozen=True, kw_only=True):
    pod: PodName | None  # None: the kubelet is still admitting it, or no pod has reserved the claim.
    container: str | None
    api: str
    claim: str | None = None


class DeviceReport(Value, frozen=True, kw_only=True):
    key: str
    id: str
    address: str
    kind: str
    model: str
    numa_node: int | None
    resource: str | None
    state: State
    reason: str | None
    replicas: int
    free: int  # The replicas that a new container could get.
    holders: tuple[Holder, ...]


class ContainerReport(Value, frozen=True, kw_only=True):
    pod: PodName
    container: str | None
    cards: tuple[str, ...]  # Device keys, as are the NICs.
    nics: tuple[str, ...]
    cpus: str
    aligned: bool | None  # None: the firmware names no NUMA node.
    problems: tuple[str, ...]


class CpuReport(Value, frozen=True, kw_only=True):
    """Sets of CPUs are lists such as 0-3,8."""

    enabled: bool
    blocker: str | None  # Why none is offered.
    reserved: str
    exclusive: str
    shared: str


class Report(Value, frozen=True, kw_only=True):
    version: str
    host_root: str
    host_identity: tuple[int, int] | None  # The same for / on the host and for its mount in a pod.
    api: str
    devices: tuple[DeviceReport, ...]
    containers: tuple[ContainerReport, ...]
    cpus: CpuReport
    standby: dict[str, str]  # By family: the other plugin that serves it.
    notices: tuple[str, ...]

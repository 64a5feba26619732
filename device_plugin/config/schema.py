"""Every key of the config, with its default and its limits."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from device_plugin.model.cpus import parse_list

MAX_REPLICAS = 1024  # Of one device.

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_ADDRESS = r"([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]"
_VF_RANGES = r"(#[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*)?"


def _text(pattern: str, description: str) -> Meta:
    return Meta(pattern=rf"\A(?:{pattern})\Z", max_length=317, description=description)


Address = Annotated[str, _text(_ADDRESS, "a PCI address such as 0000:18:00.0")]
HostPath = Annotated[str, _text(r"(/(?!\.\.(/|\Z))[^/\0]*)+", "an absolute path on the host, with no ..")]
Replicas = Annotated[int, Meta(ge=1, le=MAX_REPLICAS, description=f"a number from 1 to {MAX_REPLICAS}")]
ShortName = Annotated[str, _text(f"({_DOMAIN}/)?{_NAME}", "a resource name such as nvidia.com/gpu")]
ResourceName = Annotated[
    str,
    _text(
        rf"(?!requests\.|.*kubernetes\.io/){_DOMAIN}/{_NAME}",
        "a resource name with a domain other than kubernetes.io, such as example.com/gpu",
    ),
]


def normal_address(address: str) -> str:
    """Spell an address as sysfs does. lspci leaves out domain 0, and nvidia-smi pads it to eight digits."""
    *domain, bus, slot = address.lower().split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{slot}"


class Section(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class GoSection(Section, frozen=True):
    """A section of the SR-IOV plugin, whose Go reader takes keys in any letter case."""


class Cpu(Section, frozen=True, kw_only=True):
    enabled: bool = False
    reserved: str | None = None  # None: the kubelet's reserved CPUs, else each NUMA node's first core.
    source: Literal["claims", "guaranteed-pods"] = "claims"
    group_by: Literal["numa", "socket", "machine"] = "numa"
    bind_memory: bool = False

    def __post_init__(self) -> None:
        try:
            parse_list(self.reserved or "")
        except ValueError as error:
            raise ValueError(f"reserved must be a CPU list such as 0-1,64: {error}") from None


class Pool(Section, frozen=True, kw_only=True):
    """Takes the devices of a family that match every selector given. The first matching pool wins."""

    resource: ResourceName
    family: str
    models: tuple[str, ...] = ()  # Shell patterns, against the model or the PCI ID.
    addresses: tuple[Address, ...] = ()
    drivers: tuple[str, ...] = ()
    rdma: bool | None = None  # Whether a NIC has an RDMA device. None: either.
    virtual_functions: bool | None = None  # None: physical functions, and any that `addresses` names.
    replicas: Replicas = 1
    every_device: bool = False  # As the shared RDMA plugin has it: one unit gives all of them.
    move_into_pod: bool = False

    def __post_init__(self) -> None:
        if self.every_device and (self.family != "nic" or self.replicas == 1):
            raise ValueError("everyDevice needs family: nic and more than one replica")
        if self.move_into_pod and (self.family != "nic" or self.replicas > 1):
            raise ValueError("moveIntoPod needs family: nic and no replicas")


class Nvidia(Section, frozen=True, kw_only=True):
    driver_root: HostPath | None = None  # None: / or the GPU Operator's, whichever has the library.
    mig_strategy: Literal["none", "single", "mixed"] = "single"
    device_list_strategy: Literal["auto", "cdi", "envvar", "volume-mounts"] = "auto"
    imex: bool = False

    @property
    def uses_cdi(self) -> bool:
        return self.device_list_strategy in ("auto", "cdi")


class SlicedResource(Section, frozen=True, kw_only=True):
    name: ShortName
    replicas: Replicas
    rename: ShortName | None = None
    devices: str | tuple[str, ...] = "all"  # Or a count, or a list of indexes and UUIDs.

    def __post_init__(self) -> None:
        if isinstance(self.devices, str) and not re.fullmatch("all|[1-9][0-9]{0,3}", self.devices):
            raise ValueError("devices must be all, a count, or a list of indexes and UUIDs")


class TimeSlicing(Section, frozen=True, kw_only=True):
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool = False
    resources: tuple[SlicedResource, ...] = ()


class Sharing(Section, frozen=True, kw_only=True):
    time_slicing: TimeSlicing = TimeSlicing()


class SriovSelectors(GoSection, frozen=True, kw_only=True):
    vendors: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    drivers: tuple[str, ...] = ()
    pci_addresses: tuple[Address, ...] = ()
    pf_names: tuple[
        Annotated[str, _text(f"[^#]+{_VF_RANGES}", "a name such as eth0 or eth0#0,2-3")], ...
    ] = ()
    root_devices: tuple[
        Annotated[str, _text(_ADDRESS + _VF_RANGES, "an address such as 0000:86:00.0 or 0000:86:00.0#0-3")],
        ...,
    ] = ()
    link_types: tuple[str, ...] = ()
    acpi_indexes: tuple[str, ...] = ()
    is_rdma: bool = False
    need_vhost_net: bool = False


class SriovResource(GoSection, frozen=True, kw_only=True):
    resource_name: Annotated[str, _text(_NAME, "a name such as sriov_net_a")]
    resource_prefix: Annotated[str, _text(_DOMAIN, "a domain such as intel.com")] = "intel.com"
    device_type: Literal["netDevice"] = "netDevice"
    exclude_topology: bool = False
    selectors: tuple[SriovSelectors, ...] = ()
    additional_info: dict[str, dict[str, str]] = {}
    selector_obj: None = None  # The SR-IOV operator writes this internal field, always as null.

    @property
    def resource(self) -> str:
        return f"{self.resource_prefix}/{self.resource_name}"


class Config(Section, frozen=True, kw_only=True):
    api: Literal["auto", "device-plugin", "dra"] = "auto"
    placement: Literal["pack", "spread"] = "pack"
    cordon: tuple[Address, ...] = ()
    cpu: Cpu = Cpu()
    ignore_families: tuple[str, ...] = ()  # Left to their own plugins.
    topology_file: HostPath | None = None  # NCCL's XML, for a VM that hides its PCIe switches.
    pools: tuple[Pool, ...] = ()
    nvidia: Nvidia = Nvidia()
    sharing: Sharing = Sharing()  # As NVIDIA's plugin has it.
    resource_list: tuple[SriovResource, ...] = ()  # As the SR-IOV plugin has it.

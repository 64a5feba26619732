"""AMD GPUs and their compute partitions."""

import functools
import re
import time
from collections.abc import Mapping

import msgspec

from device_plugin.config.schema import Config
from device_plugin.host import drm, pci
from device_plugin.host.files import list_numbers, read_int, read_text
from device_plugin.model.device import Device, Reading
from device_plugin.model.grant import Grant, plain_nodes
from device_plugin.model.host import Host, PciFunction

RIVALS = r"amd\.com[/_].*|gpu\.amd\.com"
WATCHED: tuple[str, ...] = ("sys/class/drm", "sys/class/kfd/kfd/topology/nodes")

VENDOR = 0x1002
KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
PLATFORM = "sys/devices/platform"

# The blocks that hold or move a job's data. Each read asks the firmware, so the others are left alone.
_RAS_BLOCKS = ("umc", "gfx", "sdma", "mmhub", "xgmi_wafl")
SHARING_SECONDS = 0.5  # A card's partitions share one reading, and a fault still arrives within 2 s.
# KFD's gfx_target_version of the graphics in Ryzen and EPYC 4000 processors. All of gfx115x are.
_INTEGRATED = (80001, 90002, 90012, 100303, 100305, 100306, 100307, 110003, *range(110500, 110600))

Properties = dict[str, int]


def discover(host: Host, config: Config, function: PciFunction) -> tuple[Device, ...]:
    is_gpu = function.vendor == VENDOR and pci.base_class(function) in (pci.DISPLAY, pci.ACCELERATOR)
    if not is_gpu and function.driver != "amdgpu":
        return ()
    folder = function.path
    nodes = drm.read_nodes(folder) if function.driver in ("amdgpu", None) else ()
    kfd = _kfd_by_render_minor(host).get(drm.render_minor(nodes), {}) if nodes else {}
    hive = kfd.get("hive_id") or read_int(folder / "xgmi_hive_info/xgmi_hive_id")
    memory = read_int(folder / "mem_info_vram_total")
    virtual = function.physical_function is not None
    card = Device(
        id=function.address,
        family="amd",
        kind="gpu",
        location=function.location,
        model=read_text(folder / "product_name") or "AMD GPU",
        pci_id=function.pci_id,
        driver=function.driver,
        virtual=virtual,
        resource=None if virtual or kfd.get("gfx_target_version") in _INTEGRATED else "amd.com/gpu",
        unusable=None if nodes else pci.driver_problem(function.driver, "amdgpu"),
        nodes=nodes,
        attributes={"memoryBytes": memory} if memory else {},
        island=f"hive-{hive:x}" if hive else None,
    )
    mode = read_text(folder / "current_compute_partition") or ""
    others = _other_partitions(host, kfd) if kfd and not virtual else {}
    if not nodes or not (others or mode in ("DPX", "TPX", "QPX", "CPX")):
        return (card,)
    if not kfd:
        reason = f"it waits for KFD to list its {mode} partitions. The agent must be allowed to open /dev/dri"
        return (msgspec.structs.replace(card, unusable=reason, nodes=()),)
    profile = "_".join(filter(None, (mode, read_text(folder / "current_memory_partition")))).lower()
    return tuple(
        msgspec.structs.replace(
            card,
            id=name,
            partition=str(number),
            model=f"{card.model} {profile}".strip(),
            nodes=own_nodes,
            attributes={"profile": profile} if profile else {},
        )
        for number, (name, own_nodes) in sorted({0: (card.id, nodes), **others}.items())
    )


def health(host: Host, device: Device, memory: Mapping[str, int | str]) -> Reading:
    folder = pci.folder_of(host.root, device.address)
    if device.id == device.address:
        lost = drm.lost_node(folder, device.nodes)
    else:  # A partition's platform device outlives its card's driver.
        lost = drm.lost_node(f"{host.root}/{PLATFORM}/{device.id}", device.nodes)
        lost = lost or (None if drm.read_nodes(folder) else "its card's driver was unloaded")
    if lost:
        return Reading(fault=lost, memory=dict(memory))
    if device.partition is None:
        latest = _uncorrectable(folder)
    else:
        latest = _shared_uncorrectable(folder, time.monotonic() // SHARING_SECONDS)
    counts, faults = dict(memory), []
    for block in _RAS_BLOCKS:
        if (count := latest.get(block)) is not None:
            # Only a rise is a fault. A count falls when the driver starts afresh, which is the cure.
            if count < int(counts.get(block, count + 1)):
                counts[f"{block}.baseline"] = min(count, int(counts.get(f"{block}.baseline", count)))
            counts[block] = count
        if new := int(counts.get(block, 0)) - int(counts.get(f"{block}.baseline", 0)):
            faults.append(f"{new} in {block}")
    fault = f"it has uncorrectable errors ({', '.join(faults)}). Reload amdgpu or reboot" if faults else None
    return Reading(fault=fault, memory=counts)


def grant(host: Host, config: Config, device: Device, resource: str) -> Grant:
    """ROCm numbers the GPUs that it can open from 0, so a variable with the host's numbers would be wrong."""
    return Grant(order=drm.render_minor(device.nodes), nodes=plain_nodes(*device.nodes, "/dev/kfd"))


def _uncorrectable(folder: str) -> dict[str, int]:
    """Return the error count of each block that gives one."""
    texts = {block: read_text(f"{folder}/ras/{block}_err_count") or "" for block in _RAS_BLOCKS}
    matches = {block: re.search(r"^ue: *([0-9]{1,20})\b", text, re.M) for block, text in texts.items()}
    return {block: int(match[1]) for block, match in matches.items() if match}


@functools.lru_cache(maxsize=16)
def _shared_uncorrectable(folder: str, period: float) -> dict[str, int]:
    return _uncorrectable(folder)


def _other_partitions(host: Host, first: Properties) -> dict[int, tuple[str, tuple[str, ...]]]:
    """Return the ID and nodes of each partition after the first, by its number."""
    partitions = {}
    for minor, (name, nodes) in _platform_devices(host).items():
        # These exist in every mode. Only the ones that KFD lists are real.
        kfd = _kfd_by_render_minor(host).get(minor)
        if kfd and _slot(kfd) == _slot(first):
            # KFD puts the partition's number into the function bits. Older kernels leave them 0.
            partitions[kfd.get("location_id", 0) & 7 or minor - first["drm_render_minor"]] = (name, nodes)
    return partitions


def _slot(kfd: Properties) -> tuple[int, int]:
    return kfd.get("domain", 0), kfd.get("location_id", 0) >> 3


@functools.lru_cache(maxsize=1)
def _kfd_by_render_minor(host: Host) -> dict[int, Properties]:
    gpus = {}
    for number in list_numbers(f"{host.root}/{KFD_NODES}", ""):
        text = read_text(f"{host.root}/{KFD_NODES}/{number}/properties") or ""
        properties = {name: int(value) for name, value in re.findall(r"(\w+) ([0-9]{1,20})\b", text)}
        if properties.get("drm_render_minor"):
            gpus[properties["drm_render_minor"]] = properties
    return gpus


@functools.lru_cache(maxsize=1)
def _platform_devices(host: Host) -> dict[int, tuple[str, tuple[str, ...]]]:
    """Return the name and nodes of each amdgpu_xcp_K, by its render minor."""
    names = [f"amdgpu_xcp_{number}" for number in list_numbers(f"{host.root}/{PLATFORM}", "amdgpu_xcp_")]
    found = ((name, drm.read_nodes(f"{host.root}/{PLATFORM}/{name}")) for name in names)
    return {drm.render_minor(nodes): (name, nodes) for name, nodes in found if nodes}

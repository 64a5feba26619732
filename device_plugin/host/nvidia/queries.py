"""The questions that a child puts to NVML about one GPU."""

import ctypes
import math
import time
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from device_plugin.model.nvidia import Card, Checkup, MigSlice

LOST = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
_RECOVERY_ACTION_FIELD = 230
# By NVML's numbers, and spelled as NVIDIA's DRA driver does, as existing claims select on them.
_BRANDS = (
    *("Unknown", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "NvidiaVApps", "NvidiaVPC"),
    *("NvidiaVCS", "NvidiaVWS", "NvidiaCloudGaming", "QuadroRTX", "NvidiaRTX", "Nvidia", "GeForceRTX"),
    "TitanRTX",
)
_ARCHITECTURES = dict(
    enumerate(("Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere", "Ada Lovelace", "Hopper"), start=2)
) | {10: "Blackwell", 13: "Rubin"}
_PROFILE_SUFFIXES = {  # By NVML_GPU_INSTANCE_PROFILE_*.
    **dict.fromkeys((0x7, 0x8), "+me"),
    **dict.fromkeys((0xA, 0xB, 0xC, 0x11), "+gfx"),
    **dict.fromkeys((0xD, 0xE), "-me"),
    **dict.fromkeys((0xF, 0x10), "+me.all"),
}


def optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return None for what this card or this driver cannot tell."""
    try:
        return query(*arguments)
    except nvml.NVMLError as error:
        if error.value in LOST:
            raise
        return None


def is_in_mig_mode(gpu: Any) -> bool:
    modes = optional(nvml.nvmlDeviceGetMigMode, gpu)
    return bool(modes and modes[0] == nvml.NVML_DEVICE_MIG_ENABLE)


def read_checkup(gpu: Any) -> Checkup:
    started = time.monotonic()
    fields = optional(nvml.nvmlDeviceGetFieldValues, gpu, [_RECOVERY_ACTION_FIELD])
    if rows := optional(nvml.nvmlDeviceGetRemappedRows, gpu):
        _, _, pending, failed = rows
        pending = pending or failed
    else:  # Before Ampere, cards retire pages and do not remap rows.
        pending = optional(nvml.nvmlDeviceGetRetiredPagesPendingStatus, gpu)
    counter = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    return Checkup(
        at=started,
        recovery_action=fields[0].value.uiVal if fields and fields[0].nvmlReturn == 0 else None,
        ecc_errors=optional(nvml.nvmlDeviceGetTotalEccErrors, gpu, *counter),
        repair_pending=None if pending is None else bool(pending),
        energy=optional(nvml.nvmlDeviceGetTotalEnergyConsumption, gpu),
    )


def read_card(gpu: Any) -> Card:
    mig = is_in_mig_mode(gpu)
    states = [optional(nvml.nvmlDeviceGetNvLinkState, gpu, n) for n in range(nvml.NVML_NVLINK_MAX_LINKS)]
    ends = [optional(nvml.nvmlDeviceGetNvLinkRemotePciInfo, gpu, n) for n, up in enumerate(states) if up]
    fabric = nvml.c_nvmlGpuFabricInfo_t()  # Stays zero, which is "not supported", if the call fails.
    optional(nvml.nvmlDeviceGetGpuFabricInfo, gpu, ctypes.byref(fabric))
    problem = _fabric_problem(fabric)
    cluster = uuid.UUID(bytes=bytes(fabric.clusterUuid))
    return Card(
        uuid=nvml.nvmlDeviceGetUUID(gpu),
        attributes=_attributes(gpu),
        mig=mig,
        slices=_slices(gpu) if mig else (),
        links=dict(Counter(f"{end.domain:04x}:{end.bus:02x}:{end.device:02x}.0" for end in ends if end)),
        links_down=nvml.NVML_FEATURE_DISABLED in states and not any(states),
        has_fabric=fabric.state != nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED,
        fabric_problem=problem,
        clique=(str(cluster), fabric.cliqueId) if cluster.int and not problem else None,
    )


def _fabric_problem(fabric: Any) -> str | None:
    if fabric.state == nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return None
    if fabric.state != nvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return "its NVSwitch fabric is not ready: check that nvidia-fabricmanager runs"
    if fabric.status != nvml.NVML_SUCCESS:
        return f"it could not join its NVSwitch fabric (status {fabric.status}): see the fabric manager's log"
    return None


def _attributes(gpu: Any) -> dict[str, int | str]:
    memory = optional(nvml.nvmlDeviceGetMemoryInfo, gpu)
    capability = optional(nvml.nvmlDeviceGetCudaComputeCapability, gpu)
    driver = optional(nvml.nvmlSystemGetDriverVersion)
    cuda = optional(nvml.nvmlSystemGetCudaDriverVersion)
    values = {
        "productName": optional(nvml.nvmlDeviceGetName, gpu),
        "brand": dict(enumerate(_BRANDS)).get(optional(nvml.nvmlDeviceGetBrand, gpu)),
        "architecture": _ARCHITECTURES.get(optional(nvml.nvmlDeviceGetArchitecture, gpu)),
        "index": optional(nvml.nvmlDeviceGetIndex, gpu),
        "memoryBytes": memory.total if memory else None,
        "cudaComputeCapability": _semver(*capability) if capability else None,
        "driverVersion": _semver(*filter(str.isdecimal, driver.split("."))) if driver else None,
        "cudaDriverVersion": _semver(cuda // 1000, cuda % 1000 // 10) if cuda else None,
    }
    return {name: value for name, value in values.items() if value is not None}


def _semver(*parts: int | str) -> str:
    """A semantic version has three parts and no leading zero, which 550.54.03 has."""
    return ".".join(str(int(part)) for part in (*parts, 0, 0, 0)[:3])


def _slices(gpu: Any) -> tuple[MigSlice, ...]:
    indexes = range(optional(nvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0)
    # An index may be empty, or its slice may be destroyed while it is read.
    return tuple(filter(None, (optional(_slice, gpu, index) for index in indexes)))


def _slice(gpu: Any, index: int) -> MigSlice:
    mig = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
    sizes = nvml.nvmlDeviceGetAttributes(mig)
    gi = nvml.nvmlDeviceGetGpuInstanceId(mig)
    memory, total = sizes.memorySizeMB << 20, nvml.nvmlDeviceGetMemoryInfo(gpu).total
    # NVIDIA names a slice by the eighths of the card's memory that it takes, and rounds halves up.
    gigabytes = (math.ceil(memory / total * 8) * math.ceil(total / 2**30) + 4) // 8
    compute, share = sizes.computeInstanceSliceCount, sizes.gpuInstanceSliceCount
    prefix = "" if compute == share else f"{compute}c."
    return MigSlice(
        uuid=nvml.nvmlDeviceGetUUID(mig),
        gi=gi,
        ci=nvml.nvmlDeviceGetComputeInstanceId(mig),
        profile=f"{prefix}{share}g.{gigabytes}gb{optional(_profile_suffix, gpu, gi) or ''}",
        memory_bytes=memory,
    )


def _profile_suffix(gpu: Any, gi: int) -> str | None:
    profile_id = nvml.nvmlGpuInstanceGetInfo(nvml.nvmlDeviceGetGpuInstanceById(gpu, gi)).profileId
    for profile, suffix in _PROFILE_SUFFIXES.items():
        info = optional(nvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu, profile, 1)
        if info and info.id == profile_id:
            return suffix
    return None

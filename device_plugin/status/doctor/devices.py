"""Checks the agent, the devices and their vendors' software."""

from collections.abc import Iterable, Iterator, Sequence

from device_plugin.host.nvidia import notices
from device_plugin.model.device import Device
from device_plugin.model.report import Report
from device_plugin.status.doctor.evidence import Evidence, Finding

MOST_NAMED = 8
# How the notices start that a check reports in its own words.
_CHECKED_NOTICES = {
    "NVML is not loaded": ("nvml",),
    "Some NVIDIA GPUs have no CDI spec": ("toolkit",),
    "nvidia.imex is on": ("imex",),
    "Standing by": ("rivals",),
    "Cannot spread": ("topology-manager",),
    "No CPUs are offered": ("cpu-manager", "nri"),
}


def agent(evidence: Evidence) -> Iterator[Finding]:
    if isinstance(evidence.agent, Report):
        yield Finding("agent", "ok", f"Version {evidence.agent.version} is running.")
    else:
        problem, _, fix = evidence.agent.partition(". ")
        yield Finding("agent", "skipped", f"{problem[:1].upper()}{problem[1:]}.", fix or None)


def rivals(evidence: Evidence) -> Iterator[Finding]:
    for family, rival in evidence.rivals.items():
        yield Finding(
            "rivals",
            "warning",
            f"The {family} devices are served by {rival}, so the agent stands by.",
            f"Remove that plugin from this node, or add {family} to ignoreFamilies.",
        )
    if not evidence.rivals:
        yield Finding("rivals", "ok", "No other plugin serves these devices.")


def drivers(evidence: Evidence) -> Iterator[Finding]:
    inventory = evidence.inventory
    waiting: dict[str, list[Device]] = {}
    for device in inventory.devices:
        reason = inventory.not_offered.get(device.key, "")
        if reason and _has_notice(device, inventory.notices):
            waiting.setdefault(reason, []).append(device)
    for reason, devices in waiting.items():
        problem, fix = _problem_and_fix(reason)
        yield Finding("drivers", "error", f"{_named(devices)} cannot be offered: {problem}", fix)
    if not waiting:
        message = f"{len(inventory.offers)} of {len(inventory.devices)} devices are in a pool."
        yield Finding("drivers", "ok", f"No device waits for a driver. {message}")


def health(evidence: Evidence) -> Iterator[Finding]:
    if isinstance(evidence.agent, Report):
        faulty = [device for device in evidence.agent.devices if device.state == "unhealthy"]
        for device in faulty:
            fix = "Look in the kernel's log, then reset or replace it. It returns once the fault clears."
            yield Finding("health", "error", f"{device.key} is unhealthy: {device.reason}.", fix)
        if not faulty:
            yield Finding("health", "ok", "No device has a fault.")


def firmware(evidence: Evidence) -> Iterator[Finding]:
    inventory = evidence.inventory
    lost = [offer.device for offer in inventory.offers if offer.device.location.numa_node is None]
    if lost and sum(bool(node.cpus) for node in inventory.numa_nodes) > 1:
        yield Finding(
            "firmware",
            "warning",
            f"The firmware reports no NUMA node for {_named(lost)}, so nothing can be aligned with it.",
            "Turn NUMA on in the BIOS, or update it. In a VM, set topologyFile to the provider's NCCL file.",
        )
    else:
        yield Finding("firmware", "ok", "No offered device lacks a NUMA node that matters.")


def nvml(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.has_nvidia_driver:
        return
    if notice := _notice(evidence, "nvml"):
        fix = "Install the driver's libraries or set nvidia.driverRoot, and let the agent open /dev/nvidia*."
        yield Finding("nvml", "warning", notice, fix)
    else:
        yield Finding("nvml", "ok", "NVML loads.")


def toolkit(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.has_nvidia_driver or evidence.config.nvidia.device_list_strategy not in ("auto", "cdi"):
        return
    gpus = [offer for offer in evidence.inventory.offers if offer.device.family == "nvidia"]
    bare = [offer.device for offer in gpus if not offer.grant.cdi_devices]
    if bare and "nvidia" not in (evidence.runtime.default_runtime or ""):
        yield Finding(
            "toolkit",
            "warning",
            f"No CDI spec covers {_named(bare)}, so containers get no driver libraries from the runtime.",
            "Install NVIDIA's container toolkit on the host. The agent then makes a spec with nvidia-ctk.",
        )
    elif gpus:
        yield Finding("toolkit", "ok", "Containers get the driver's libraries.")


def imex(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.config.nvidia.imex or evidence.nvidia is None:
        return
    if evidence.nvidia.imex_major is None:
        yield Finding("imex", "error", *_problem_and_fix(notices.NO_IMEX))
    elif not evidence.imex_daemon_runs:
        message = "The IMEX daemon is not running, so GPUs cannot share memory across nodes."
        yield Finding("imex", "error", message, "Start the nvidia-imex service on each node of the domain.")
    else:
        yield Finding("imex", "ok", "The driver has IMEX channels, and the daemon is running.")


def other_notices(evidence: Evidence, findings: Sequence[Finding]) -> Iterator[Finding]:
    checked = {finding.check for finding in findings if finding.level != "skipped"}
    told = tuple(start for start, checks in _CHECKED_NOTICES.items() if checked.intersection(checks))
    for notice in evidence.notices:
        about_driver = any(_has_notice(device, [notice]) for device in evidence.inventory.devices)
        if not (about_driver or notice.startswith(told)):
            yield Finding("notice", "warning", *_problem_and_fix(notice))


def _notice(evidence: Evidence, check: str) -> str | None:
    starts = tuple(start for start, checks in _CHECKED_NOTICES.items() if check in checks)
    return next((notice for notice in evidence.notices if notice.startswith(starts)), None)


def _has_notice(device: Device, texts: Iterable[str]) -> bool:
    return any(text.startswith(f"{device.address} is not offered") for text in texts)


def _problem_and_fix(text: str) -> tuple[str, str]:
    """Reasons and notices end with their fix, as a sentence or after a colon."""
    problem, _, fix = text.rstrip(".").rpartition(". " if ". " in text else ": ")
    if not problem:
        return f"{fix}.", "Read the agent's log and the kernel's for the cause."
    return f"{problem}.", f"{fix[:1].upper()}{fix[1:]}."


def _named(devices: Sequence[Device]) -> str:
    names = ", ".join(device.key for device in devices[:MOST_NAMED])
    return f"{names} and {len(devices) - MOST_NAMED} more" if len(devices) > MOST_NAMED else names

"""Checks a node's set-up. Each check is a pure function from the evidence to findings."""

from device_plugin.status.doctor import cluster, devices, kubelet, runtime
from device_plugin.status.doctor.evidence import Evidence, Finding

CHECKS = (
    devices.agent,
    kubelet.topology_manager,
    kubelet.cpu_manager,
    runtime.nri,
    runtime.cdi,
    runtime.default_runtime,
    cluster.dra,
    cluster.scheduler,
    devices.rivals,
    devices.drivers,
    devices.health,
    devices.firmware,
    devices.nvml,
    devices.toolkit,
    devices.imex,
)


def examine(evidence: Evidence) -> list[Finding]:
    findings = [finding for check in CHECKS for finding in check(evidence)]
    return findings + list(devices.other_notices(evidence, findings))

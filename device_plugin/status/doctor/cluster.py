"""Checks what the cluster's version and feature gates mean for DRA."""

from collections.abc import Iterator

from device_plugin.status.doctor.evidence import ClusterFacts, Evidence, Finding


def dra(evidence: Evidence) -> Iterator[Finding]:
    cluster, config = evidence.cluster, evidence.config
    cpu_claims = config.cpu.enabled and config.cpu.source == "claims"
    if not isinstance(cluster, ClusterFacts):
        if evidence.cluster_failed:
            yield Finding("dra", "warning", f"The API server failed: {cluster}.", "Check --kubeconfig.")
        else:
            yield Finding("dra", "skipped", "There is no API server to ask.", "Pass --kubeconfig.")
    elif cpu_claims and not (cluster.serves_dra and evidence.uses_dra):
        yield Finding(
            "dra",
            "error",
            "cpu.source is claims, but no claims are served here.",
            "Set cpu.source: guaranteed-pods, or use api: auto on Kubernetes 1.34 or later.",
        )
    elif not cluster.serves_dra:
        message = f"Kubernetes 1.{cluster.minor} does not serve resource.k8s.io/v1 here"
        if config.api == "dra":
            fix = "Set api: auto, or use Kubernetes 1.34 or later with the DynamicResourceAllocation gate on."
            yield Finding("dra", "error", f"{message}, so api: dra offers nothing.", fix)
        else:
            yield Finding("dra", "ok", f"{message}, so only the device-plugin API is used.")
    elif cpu_claims and cluster.consumable_capacity is False:
        yield Finding(
            "dra",
            "warning",
            "The DRAConsumableCapacity gate is off, so claims cannot ask for an amount of dra.cpu/cpu.",
            "Turn that gate on in the API server, the scheduler and the kubelet. It is on from 1.36.",
        )
    else:
        gate = {True: "on", False: "off", None: "unknown"}[cluster.consumable_capacity]
        message = f"Kubernetes 1.{cluster.minor} serves DRA. The DRAConsumableCapacity gate is {gate}."
        yield Finding("dra", "ok", message)


def scheduler(evidence: Evidence) -> Iterator[Finding]:
    if not (isinstance(evidence.cluster, ClusterFacts) and evidence.cluster.serves_dra and evidence.uses_dra):
        return
    minor = evidence.cluster.minor
    fix = "Give each device a request of its own, with a selector on the attribute."
    if minor == 34:
        message = "The scheduler of 1.34 lets equal values pass a claim's distinctAttribute."
        yield Finding("scheduler", "note", message, fix)
    elif minor <= 36:
        message = f"In 1.{minor}, distinctAttribute is unreliable where one request takes several devices."
        yield Finding("scheduler", "note", message, fix)

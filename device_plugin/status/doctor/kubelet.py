"""Checks the kubelet's Topology Manager and CPU manager."""

from collections.abc import Iterator

from device_plugin.placement.admission import MAX_NUMA_NODES
from device_plugin.status.doctor.evidence import Evidence, Finding

_RESTART = "in the kubelet's config, and restart the kubelet."


def topology_manager(evidence: Evidence) -> Iterator[Finding]:
    check, policy = "topology-manager", evidence.kubelet.topology_policy
    if policy is None:
        message = "The kubelet's command line and config file cannot be read."
        yield Finding(check, "skipped", message, "Run this on the node, or correct --host-root.")
        return
    findings = list(_policy_findings(check, evidence, policy))
    yield from findings
    if not findings:
        yield Finding(check, "ok", f"The policy is {policy}, with scope {evidence.kubelet.topology_scope}.")


def _policy_findings(check: str, evidence: Evidence, policy: str) -> Iterator[Finding]:
    inventory, config = evidence.inventory, evidence.config
    if policy != "none" and len(inventory.numa_nodes) > MAX_NUMA_NODES:
        yield Finding(
            check,
            "warning",
            f"The host has {len(inventory.numa_nodes)} NUMA nodes, and under {policy} the kubelet starts "
            f"with at most {MAX_NUMA_NODES} unless it is told otherwise.",
            f"Set topologyManagerPolicy: none, or the policy option max-allowable-numa-nodes, {_RESTART}",
        )
    nodes = {offer.device.location.numa_node for offer in inventory.offers} - {None}
    if config.api == "dra" or not nodes or inventory.nodes_with_cpus < 2:
        return  # No policy changes anything.
    if config.placement == "spread":
        if policy != "none":
            yield Finding(
                check,
                "warning",
                f"placement is spread, but under {policy} the kubelet picks the NUMA node, lowest first.",
                f"Use placement: pack, or set topologyManagerPolicy: none {_RESTART}",
            )
    elif policy in ("none", "best-effort"):
        yield Finding(
            check,
            "warning",
            f"The policy is {policy}, so a pod that no longer fits one NUMA node runs across several.",
            f"To refuse such pods instead, set topologyManagerPolicy: restricted {_RESTART}",
        )
    if policy == "single-numa-node" and len(nodes) > 1:
        yield Finding(
            check,
            "warning",
            "The policy is single-numa-node, which refuses every pod that asks for all of a host's cards.",
            f"Set topologyManagerPolicy: restricted {_RESTART}",
        )
    if policy != "none" and evidence.kubelet.topology_scope == "pod":
        yield Finding(
            check,
            "note",
            "The scope is pod, so a pod's containers are judged together and not each on its own NUMA node.",
            f"If they do not talk to each other, set topologyManagerScope: container {_RESTART}",
        )


def cpu_manager(evidence: Evidence) -> Iterator[Finding]:
    check, static = "cpu-manager", evidence.cpu_manager == "static"
    if static and evidence.config.cpu.enabled:
        yield Finding(
            check,
            "error",
            "The kubelet's static CPU manager and cpu.enabled both assign CPUs, so the agent offers none.",
            "Set cpu.enabled: false. Or set cpuManagerPolicy: none, drain the node, remove the kubelet's "
            "cpu_manager_state, and restart it.",
        )
    elif static and evidence.kubelet.topology_policy == "none" and evidence.inventory.offers:
        yield Finding(
            check,
            "warning",
            "The static CPU manager picks CPUs without regard to devices, as the topology policy is none.",
            f"Set topologyManagerPolicy: restricted {_RESTART}",
        )
    elif evidence.cpu_manager is None:
        yield Finding(check, "skipped", "cpu_manager_state cannot be read.", "Correct --kubelet-dir.")
    else:
        yield Finding(check, "ok", f"The kubelet's CPU manager policy is {evidence.cpu_manager}.")

"""Checks the container runtime: NRI, CDI, and what its default runtime hands out unasked."""

from collections.abc import Iterator

from device_plugin.model.report import Report
from device_plugin.node.cpus import NO_NRI
from device_plugin.status.doctor.evidence import ClusterFacts, Evidence, Finding

_UNREAD = "The runtime's config cannot be read."
_ON_THE_NODE = "Run this on the node, or correct --host-root."


def nri(evidence: Evidence) -> Iterator[Finding]:
    offers, agent = evidence.inventory.offers, evidence.agent
    if not (evidence.config.cpu.enabled or any(offer.move_into_pod for offer in offers)):
        yield Finding("nri", "ok", "NRI is not needed: no exclusive CPUs, and no NIC moves into a pod.")
    elif not evidence.nri_socket_exists or (isinstance(agent, Report) and agent.cpus.blocker == NO_NRI):
        yield Finding(
            "nri",
            "error",
            "NRI is not connected, so CPUs cannot be pinned and NICs cannot move into pods.",
            'Set disable = false under [plugins."io.containerd.nri.v1.nri"] and restart containerd, '
            "or correct --nri-socket.",
        )
    else:
        yield Finding("nri", "ok", "The runtime has its NRI socket.")


def cdi(evidence: Evidence) -> Iterator[Finding]:
    runtime, offers = evidence.runtime, evidence.inventory.offers
    version = evidence.cluster.runtime_version or "" if isinstance(evidence.cluster, ClusterFacts) else ""
    enabled = runtime.cdi
    if enabled is None and runtime.config_file:
        if version.startswith("containerd://"):
            enabled = not version.startswith("containerd://1.")
        elif runtime.config_version == 3:
            enabled = True
    fix = (
        'On containerd 1.7, set enable_cdi = true under [plugins."io.containerd.grpc.v1.cri"] and '
        "restart it. From 2.0 it is on unless the config turns it off."
    )
    claims = evidence.uses_dra and (offers or evidence.config.cpu.enabled)
    if not (claims or any(offer.grant.cdi_devices for offer in offers)):
        yield Finding("cdi", "ok", "CDI is not needed: no claims are served, and no GPU has a CDI spec.")
    elif enabled is None:
        yield Finding("cdi", "skipped", "The runtime's config does not say whether CDI is on.", fix)
    elif enabled:
        yield Finding("cdi", "ok", "CDI is on.")
    else:
        message = f"CDI is off in {runtime.config_file}, so containers silently get nothing from CDI specs."
        yield Finding("cdi", "error", message, fix)


def default_runtime(evidence: Evidence) -> Iterator[Finding]:
    check, name = "default-runtime", evidence.runtime.default_runtime
    families = {device.family for device in evidence.inventory.devices}
    if not families & {"nvidia", "gaudi"}:
        return
    if name is None:
        yield Finding(check, "skipped", _UNREAD, _ON_THE_NODE)
    elif "nvidia" in name and "nvidia" in families and evidence.runtime.nvidia_trusts_variable:
        yield Finding(
            check,
            "warning",
            f"The default runtime is {name}, so a pod that asks for no GPU gets every one if its image "
            "sets NVIDIA_VISIBLE_DEVICES=all.",
            "Make runc the default and turn CDI on. Or, in the toolkit's config, set "
            "accept-nvidia-visible-devices-envvar-when-unprivileged = false and "
            "accept-nvidia-visible-devices-as-volume-mounts = true, with "
            "nvidia.deviceListStrategy: volume-mounts in ours.",
        )
    elif "habana" in name and "gaudi" in families:
        yield Finding(
            check,
            "warning",
            f"The default runtime is {name}, so a pod that asks for no card gets those that its own "
            "HABANA_VISIBLE_DEVICES names.",
            "Make runc the default, and give a RuntimeClass to the pods that need the vendor's runtime.",
        )
    else:
        yield Finding(check, "ok", f"The default runtime is {name}, which hands out no card unasked.")

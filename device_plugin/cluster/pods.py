"""The little that is kept of a pod."""

from collections.abc import Iterator

import msgspec

from device_plugin.cluster.client import Json
from device_plugin.model.holds import Limits, Pod

_MIRROR = "kubernetes.io/config.mirror"


class PodObject(msgspec.Struct, frozen=True, kw_only=True):
    pod: Pod
    api_uid: str  # Differs from the kubelet's for a static pod.
    claim_names: frozenset[str] = frozenset()  # Also those that no container uses, as they are prepared too.


def read_pod(item: Json) -> PodObject:
    metadata, spec, status = item["metadata"], item.get("spec", {}), item.get("status", {})
    # The status names the claims that were made from templates.
    sources = (*spec.get("resourceClaims", ()), *status.get("resourceClaimStatuses", ()))
    names = {each["name"]: each["resourceClaimName"] for each in sources if each.get("resourceClaimName")}
    claims: dict[str, list[str]] = {}
    for container in (*spec.get("initContainers", ()), *spec.get("containers", ())):
        for used in container.get("resources", {}).get("claims", ()):
            if used["name"] in names:
                claims.setdefault(container["name"], []).append(names[used["name"]])
    claim_names = set(names.values())
    # The scheduler makes one more claim where it serves an extended resource through DRA.
    if extended := status.get("extendedResourceClaimStatus"):
        claim_names.add(extended["resourceClaimName"])
        for mapping in extended.get("requestMappings", ()):
            claims.setdefault(mapping["containerName"], []).append(extended["resourceClaimName"])
    pod = Pod(
        uid=_kubelet_uid(metadata),
        namespace=metadata["namespace"],
        name=metadata["name"],
        finished=status.get("phase") in ("Succeeded", "Failed"),
        deleting=bool(metadata.get("deletionTimestamp")),
        claims={container: tuple(dict.fromkeys(used)) for container, used in claims.items()},
        limits=tuple(_limits(spec)),
    )
    return PodObject(pod=pod, api_uid=metadata["uid"], claim_names=frozenset(claim_names))


def _limits(spec: Json) -> Iterator[Limits]:
    for section in ("initContainers", "containers"):
        for container in spec.get(section, ()):
            limits = container.get("resources", {}).get("limits", {})
            if resources := tuple(name for name, count in limits.items() if "/" in name and count != "0"):
                ends = section == "initContainers" and container.get("restartPolicy") != "Always"
                yield Limits(container["name"], resources, hands_on=ends)


def _kubelet_uid(metadata: Json) -> str:
    # A static pod's UID is a hash with no dashes. So no pod can pass itself off as an ordinary one.
    mirrored: str = metadata.get("annotations", {}).get(_MIRROR, "")
    uid: str = metadata["uid"]
    return mirrored if mirrored.isalnum() else uid

"""Joins the visible-devices variables of a container's several grants, of which a runtime keeps one."""

from collections import Counter
from collections.abc import Mapping

from device_plugin.model.grant import merge
from device_plugin.node.snapshot import Snapshot
from device_plugin.nri.workloads import Container, requests_of


def merged_variables(container: Container, env: Mapping[str, str], snapshot: Snapshot) -> dict[str, str]:
    """Return the variables to replace."""
    sources: dict[object, list[str]] = {
        (claim.uid, request): [device.key for device in claim.devices if device.request == request]
        for claim, request in requests_of(container, snapshot)
    }
    for hold in snapshot.holds:
        if hold.container == container.name and container.sandbox.pod.uid in hold.pod_uids:
            sources.setdefault(hold.resource, []).append(hold.key)
    if len(sources) < 2:
        return {}
    offers = snapshot.inventory.offers_by_key
    grants = [[offers[key].grant for key in keys if key in offers] for keys in sources.values()]
    setters = Counter(name for source in grants for name in merge(source).env)
    return {
        name: value
        for name, value in merge(grant for source in grants for grant in source).env.items()
        # NVIDIA's CDI specs set `void`, so that its runtime adds nothing to what they gave.
        if setters[name] > 1 and env.get(name) not in (value, "void")
    }

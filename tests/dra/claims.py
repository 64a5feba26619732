"""Writes ResourceClaims, for the stand-in and for the real cluster."""

NUMA_NODE = "resource.kubernetes.io/numaNode"


def request(name, kind="gaudi", *, where=None, **fields):
    """`kind` is a shipped class without its suffix, or a whole class name. `where` is a CEL selector."""
    selectors = {"selectors": [{"cel": {"expression": where}}]} if where else {}
    device_class = kind if "." in kind else f"{kind}.dra.numa"
    return {"name": name, "exactly": {"deviceClassName": device_class, **selectors, **fields}}


def at(address):
    return f'device.attributes["resource.kubernetes.io"].pciBusID == "{address}"'


def claim(name, *requests, namespace="default", **devices):
    """Other keywords, such as `constraints`, are fields of `spec.devices`."""
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"devices": {"requests": list(requests), **devices}},
    }

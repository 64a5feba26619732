"""Asks the API server what the checks need to know. It changes nothing."""

import contextlib
import re

from device_plugin.cluster.client import DRA, NODES, SLICES, ApiError, Client, path
from device_plugin.model.paths import DRIVER
from device_plugin.status.doctor.evidence import ClusterFacts


def ask_cluster(client: Client, node_name: str) -> ClusterFacts | str:
    """Return the facts, or why there are none."""
    try:
        minor = re.match("[0-9]+", str(client.get("/version").get("minor")))  # Some clouds say "34+".
        serves_dra = client.find(DRA) is not None
    except ApiError as error:
        return str(error)
    if minor is None:
        return "it does not tell its version"
    runtime = None
    with contextlib.suppress(ApiError, KeyError):
        runtime = client.get(path(NODES, node_name))["status"]["nodeInfo"]["containerRuntimeVersion"]
    return ClusterFacts(
        minor=int(minor[0]),
        serves_dra=serves_dra,
        consumable_capacity=_keeps_shared_devices(client, node_name) if serves_dra else None,
        runtime_version=runtime,
    )


def _keeps_shared_devices(client: Client, node_name: str) -> bool | None:
    """With its gate off, the API server drops the field, which a dry run shows."""
    trial = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"generateName": "doctor-"},
        "spec": {
            "driver": DRIVER,
            "nodeName": node_name,
            "pool": {"name": "doctor", "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": "trial", "allowMultipleAllocations": True}],
        },
    }
    try:
        return "allowMultipleAllocations" in client.create(SLICES, trial, dry_run=True)["spec"]["devices"][0]
    except (ApiError, LookupError):
        return None

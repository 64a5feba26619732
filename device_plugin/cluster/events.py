"""Events, as the API server takes them."""

import time

from device_plugin.cluster.client import Json, clipped
from device_plugin.model.holds import Pod

COMPONENT = "numa-device-plugin"
MAX_MESSAGE = 1024  # Bytes.


def about_pod(node_name: str, pod: Pod, api_uid: str, reason: str, message: str) -> Json:
    about = {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": api_uid}
    return _event(node_name, about, reason, message, "Warning")


def about_node(node_name: str, reason: str, message: str, *, warning: bool) -> Json:
    # The kubelet, too, gives the name as the UID, and `kubectl describe node` looks for that.
    about = {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_name}
    return _event(node_name, about, reason, message, "Warning" if warning else "Normal")


def _event(node_name: str, about: Json, reason: str, message: str, kind: str) -> Json:
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "name": f"{about['name'][:200].rstrip('.-')}.{time.time_ns():x}",
            "namespace": about.get("namespace", "default"),
        },
        "involvedObject": about,
        "reason": reason,
        "message": clipped(message, MAX_MESSAGE),
        "type": kind,
        "source": {"component": COMPONENT, "host": node_name},
        "reportingComponent": COMPONENT,
        "reportingInstance": node_name,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }

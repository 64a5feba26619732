"""Runs the end-to-end tests beside a real one-node Kubernetes cluster. Needs root on Debian.

    python -m tests.e2e.harness [pytest arguments]

By default every test runs on the newest Kubernetes, and those marked `every_version` on the
oldest too. `K8S=1.31`, `K8S=1.29,1.34` or `K8S=all` runs all that those versions support.

pytest runs inside the cluster's namespaces. So a test sees the node's own /dev, /run,
/var/lib/kubelet and network, and several runs can share a machine. Tests use the fixtures in
`tests/e2e/conftest.py` and the names below.
"""

from tests.e2e.harness.agent import Agent
from tests.e2e.harness.api import ApiError
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.isolation import NODE_IP, NODE_NAME
from tests.e2e.harness.pods import Pod, container, pod_manifest
from tests.e2e.harness.processes import run, stays, wait_until
from tests.e2e.harness.programs import CHART, MANIFESTS, REPOSITORY

__all__ = [
    "CHART",
    "MANIFESTS",
    "NODE_IP",
    "NODE_NAME",
    "REPOSITORY",
    "Agent",
    "ApiError",
    "Cluster",
    "Pod",
    "container",
    "pod_manifest",
    "run",
    "stays",
    "wait_until",
]

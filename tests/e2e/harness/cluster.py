"""The cluster as a test sees it."""

import contextlib
import json
import os
import shutil
import socket
import stat
from pathlib import Path

from tests.e2e.harness import control_plane, isolation
from tests.e2e.harness.api import ApiError
from tests.e2e.harness.isolation import NODE_NAME, RUN_DIR
from tests.e2e.harness.kubelet import KUBELET_DIR, Kubelet
from tests.e2e.harness.pods import Pod, pod_manifest
from tests.e2e.harness.processes import PATIENCE_SECONDS, run, wait_until
from tests.e2e.harness.programs import serves_dra
from tests.e2e.harness.runtime import CDI_DIR, Containerd

# Removed after each test, owners first. Namespaces stay, because deleting one takes seconds.
KINDS_TO_CLEAR = (
    *("validatingadmissionpolicybindings", "validatingadmissionpolicies", "daemonsets"),
    *("deployments", "replicasets", "statefulsets", "jobs", "controllerrevisions", "pods"),
    *("resourceclaims", "resourceclaimtemplates", "resourceslices", "deviceclasses", "nodes"),
    *("services", "configmaps", "secrets", "serviceaccounts", "clusterrolebindings"),
    *("clusterroles", "events"),
)
IN_EVERY_NAMESPACE = {("serviceaccounts", "default"), ("configmaps", "kube-root-ca.crt")}


def _empty(folder, keep=()):
    for entry in folder.iterdir() if folder.exists() else ():
        if entry.name in keep:
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


class Cluster:
    """A real control plane and one real node, `node0`.

    `get`, `list`, `apply`, `patch` and `delete` are those of `api.Api`. The daemons `kubelet`,
    `containerd` and `apiserver` each have `start`, `stop`, `kill`, `restart` and `log`.
    """

    node_name = NODE_NAME
    kubeconfig = control_plane.ADMIN_KUBECONFIG

    def __init__(self, version):
        self.version = version
        self.serves_dra = serves_dra(version)
        os.environ["KUBECONFIG"] = str(self.kubeconfig)
        os.environ["KUBECACHEDIR"] = str(RUN_DIR / "kubectl-cache")
        self._etcd = control_plane.start_etcd()
        self.containerd = Containerd()
        self.containerd.start()
        self.containerd.load_busybox()
        self.apiserver = control_plane.ApiServer(version)
        self.apiserver.start()
        api = self.api = self.apiserver.api
        self.get, self.list, self.apply = api.get, api.list, api.apply
        self.patch, self.delete = api.patch, api.delete
        self._controllers = control_plane.start_controllers(version, api)
        self.kubelet = Kubelet(version)
        self._built_in = {each["metadata"]["uid"] for _, each in self._objects()}

    def kubectl(self, *arguments, **options):
        """Run kubectl as the admin, and return its standard output."""
        return run("kubectl", *arguments, **options).stdout

    def helm(self, *arguments, **options):
        """Run helm as the admin, and return its standard output."""
        return run("helm", *arguments, **options).stdout

    def create_pod(self, name, limits=None, **details):
        """Create the pod that `pod_manifest` describes, and return its `Pod` without waiting."""
        self.apply(pod_manifest(name, limits, **details))
        return self.pod(name)

    def run_pod(self, name, limits=None, **details):
        """Create a pod and wait until it runs: `run_pod("a", {"habana.ai/gaudi": 4})`."""
        return self.create_pod(name, limits, **details).wait_running()

    def pod(self, name, namespace="default"):
        return Pod(self, name, namespace)

    def pods(self, labels=""):
        """Return a `Pod` for each pod, in any namespace, that matches a label selector."""
        found = (each["metadata"] for each in self.list("pods", labels=labels))
        return [self.pod(each["name"], each["namespace"]) for each in found]

    def node(self):
        """Return the real node's Node object."""
        return self.get("Node", NODE_NAME)

    def add_node(self, name, labels=None):
        """Add a Node with no kubelet. The scheduler binds pods to it, which then stay Pending."""
        room = {"cpu": "64", "memory": "256Gi", "pods": "110"}
        ready = {"type": "Ready", "status": "True"}
        node = {
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
            "status": {"capacity": room, "allocatable": room, "conditions": [ready]},
        }
        return json.loads(self.api.request("POST", "/api/v1/nodes", node))

    def allocatable(self, resource):
        """Return how many of an extended resource the Node object shows."""
        return int(self.node()["status"]["allocatable"].get(resource, 0))

    def offers(self, resource, count):
        """Tell whether the kubelet and the Node both count that many. Not fooled by a restart."""
        listed = len(self.kubelet.healthy_devices(resource)) if count else 0
        return listed == count == self.allocatable(resource)

    def wait_for_allocatable(self, resource, count, timeout=PATIENCE_SECONDS):
        wait_until(lambda: self.offers(resource, count), f"{count} of {resource}", timeout)

    def slice_devices(self, node=NODE_NAME):
        """Return the devices in a node's ResourceSlices, in their order."""
        slices = self.list("resourceslices", fields=f"spec.nodeName={node}")
        return [device for each in slices for device in each["spec"].get("devices") or []]

    def events(self, reason=None, about=None):
        """Return the events, or those with that reason, or about the object of that name."""
        wanted = {"reason": reason, "involvedObject.name": about}
        return self.list("events", fields=",".join(f"{k}={v}" for k, v in wanted.items() if v))

    def wait_for_event(self, reason, containing="", about=None):
        """Wait for such an event, and return its message."""

        def messages():
            found = (event["message"] for event in self.events(reason, about))
            return [message for message in found if containing in message]

        return wait_until(messages, f"an event {reason} that says {containing!r}")[-1]

    def mknod(self, *paths):
        """Make stand-ins for device nodes in the node's private /dev. Each acts as /dev/null."""
        for path in map(Path, paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(1, 3))

    def boot_node(self, **kubelet_settings):
        """Start the kubelet on a node that `wipe` has emptied, and wait until it is Ready."""
        self.kubelet.log_file.write_bytes(b"")
        self.kubelet.use(**kubelet_settings)
        self.kubelet.start()

        def ready():
            conditions = self.node()["status"]["conditions"]
            return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)

        self.kubelet.wait_until(ready, "the node to be Ready")

    def wipe(self):
        """Remove all that a test left. By force, so that it works whatever the test broke."""
        self.kubelet.kill()
        if not self.apiserver.running:
            self.apiserver.start()
        if not (self.containerd.running and self.containerd.nri):
            self.containerd.restart()
        self.containerd.remove_pods()
        wait_until(lambda: not self._delete_test_objects(), "the test's objects to go")
        for root in {KUBELET_DIR, self.kubelet.root_dir}:
            mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
            if volumes := [mount for mount in mounts if mount.startswith(f"{root}/")]:
                run("umount", "--lazy", *reversed(volumes))
            _empty(root)
        for folder in (CDI_DIR, Path("/var/log/pods"), Path("/run/k8s.cni.cncf.io")):
            _empty(folder)
        own = isolation.BASIC_DEVICES + isolation.DEVICE_LINKS + isolation.DEVICE_FOLDERS
        _empty(Path("/dev"), keep=own)
        for _, link in socket.if_nameindex():
            if link not in ("lo", "uplink", "uplink-peer"):
                run("ip", "link", "delete", link, check=False)  # It may have gone with its peer.

    def _objects(self):
        for kind in filter(self.api.serves, KINDS_TO_CLEAR):
            # Leaves out the many built-in roles, which are slow to list.
            for each in self.list(kind, labels="!kubernetes.io/bootstrapping"):
                yield kind, each

    def _delete_test_objects(self):
        deleted = 0
        for kind, each in self._objects():
            metadata = each["metadata"]
            name, namespace = metadata["name"], metadata.get("namespace")
            if metadata["uid"] in self._built_in or (kind, name) in IN_EVERY_NAMESPACE:
                continue
            self.delete(kind, name, namespace)
            if metadata.get("finalizers"):
                with contextlib.suppress(ApiError):  # Its controller may have been faster.
                    self.patch(kind, name, {"metadata": {"finalizers": None}}, namespace)
            deleted += 1
        return deleted

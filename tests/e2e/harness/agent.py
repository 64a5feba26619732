"""The agent from this checkout, run on the node as a plain process."""

import contextlib
import json
import os
import signal
import socket
import sys

from tests.e2e.harness.api import objects_in
from tests.e2e.harness.control_plane import AGENT_KUBECONFIG, AGENT_USER, AUDIT_LOG
from tests.e2e.harness.isolation import LOG_DIR, NODE_NAME
from tests.e2e.harness.processes import Daemon, run
from tests.e2e.harness.programs import MANIFESTS, REPOSITORY

COMMAND = (sys.executable, "-m", "device_plugin")


def grant_shipped_rights(cluster):
    """Give the agent's user the shipped role, so that a right missing from it fails a test."""
    shipped = objects_in(MANIFESTS / "node-labels.yaml")
    role = next(each for each in shipped if each["kind"] == "ClusterRole")
    header = {"apiVersion": role["apiVersion"], "metadata": {"name": "e2e-agent"}}
    binding = {
        "kind": "ClusterRoleBinding",
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "e2e-agent"},
        "subjects": [{"kind": "User", "name": AGENT_USER}],
    }
    cluster.apply(role | header, binding | header)


class Agent(Daemon):
    """`serve`, with `start`, `stop` (SIGTERM), `kill`, `restart`, `log` and `wait_for_log`.

    A second one, for an overlap, is `Agent(cluster, folder, name="second")`.
    """

    def __init__(self, cluster, folder, name="agent"):
        super().__init__(LOG_DIR / f"{name}.log")
        self._cluster = cluster
        self._audit_offset = AUDIT_LOG.stat().st_size
        self._flags = []
        self._variables = {}
        self.config_file = folder / f"{name}-config.yaml"
        self.host_root = None

    @property
    def state_dir(self):
        return self._cluster.kubelet.root_dir / "plugins/dra.numa"

    def start(
        self,
        config=None,
        *,
        simulate=None,
        host_root=None,
        kubeconfig=AGENT_KUBECONFIG,
        flags=(),
        env=None,
        wait_for=None,
    ):
        """Start it on a made-up host (`simulate="reference"`) or on a tree (`host_root=`).

        `config` is a dict. `kubeconfig=None` gives it no API server. `flags` and `env` are added
        to the command. `wait_for={"habana.ai/gaudi": 8}` waits until that much is allocatable.
        """
        assert bool(simulate) != bool(host_root), "give either simulate or host_root"
        self.host_root = host_root or self.state_dir / "simulated"
        self.write_config(config or {})
        self._flags = [
            f"--simulate={simulate}" if simulate else f"--host-root={host_root}",
            *(f"--config={self.config_file}", f"--kubelet-dir={self._cluster.kubelet.root_dir}"),
            f"--node-name={NODE_NAME}",
            *([f"--kubeconfig={kubeconfig}"] if kubeconfig else []),
            *flags,
        ]
        self._variables = env or {}
        return self.restart(wait_for)

    def restart(self, wait_for=None):
        """Kill it if it runs, and start it as before. `wait_for` is as in `start`."""
        self.kill()
        self._cluster.kubelet.forget_device_lists()
        self.spawn(*COMMAND, "serve", *self._flags, cwd=REPOSITORY, env=self._environment())
        for resource, count in (wait_for or {}).items():
            self.wait_until(
                lambda resource=resource, count=count: self._cluster.offers(resource, count),
                f"{count} of {resource}",
            )
        return self

    def wait_until_serving(self):
        """Wait until it answers on its status socket."""

        def listening():
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(str(self.state_dir / "status.sock")) == 0

        self.wait_until(listening, "its status socket")

    def write_config(self, config):
        """Replace the config file in one step. A running agent reloads it."""
        draft = self.config_file.with_suffix(".new")
        draft.write_text(json.dumps(config))
        draft.replace(self.config_file)

    def command(self, *arguments, check=True):
        """Run another command as `kubectl exec` would, and return its `CompletedProcess`."""
        places = {
            "NUMA_DEVICE_PLUGIN_CONFIG": str(self.config_file),
            "NUMA_DEVICE_PLUGIN_HOST_ROOT": str(self.host_root or "/"),
            "NUMA_DEVICE_PLUGIN_KUBELET_DIR": str(self._cluster.kubelet.root_dir),
            "NUMA_DEVICE_PLUGIN_NODE_NAME": NODE_NAME,
        }
        variables = places | self._environment()
        return run(*COMMAND, *arguments, check=check, cwd=REPOSITORY, env=variables)

    def status(self):
        """Return the output of `status -o json`."""
        return json.loads(self.command("status", "-o", "json").stdout)

    def api_requests(self, verbs=None):
        """Return (verb, URL, HTTP status) of its requests in this test, from the audit log."""
        with AUDIT_LOG.open("rb") as log:
            log.seek(self._audit_offset)
            entries = {each["auditID"]: each for each in map(json.loads, log)}
        return [
            (each["verb"], each["requestURI"], each["responseStatus"]["code"])
            for each in entries.values()
            if verbs is None or each["verb"] in verbs
        ]

    def api_writes(self):
        return self.api_requests({"create", "update", "patch", "delete", "deletecollection"})

    def kill_with_children(self):
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.kill()

    def _environment(self):
        # Otherwise an agent that was given no --kubeconfig would find the admin's.
        inherited = {name: value for name, value in os.environ.items() if name != "KUBECONFIG"}
        return inherited | self._variables

"""The kubelet, started from the shipped kubelet config."""

import json
import time
from pathlib import Path

import yaml

from tests.e2e.harness.control_plane import ADMIN_KUBECONFIG, feature_gates
from tests.e2e.harness.isolation import LOG_DIR, NODE_IP, RUN_DIR
from tests.e2e.harness.processes import Daemon
from tests.e2e.harness.programs import MANIFESTS

KUBELET_DIR = Path("/var/lib/kubelet")
DEVICE_PLUGIN_DIR = KUBELET_DIR / "device-plugins"
CHECKPOINT = DEVICE_PLUGIN_DIR / "kubelet_internal_checkpoint"

FOR_TESTS = {
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,  # An image that it removed could not be pulled again.
    "kubeReserved": {"cpu": "100m"},  # The static CPU manager needs a reservation.
    "makeIPTablesUtilChains": False,
    "nodeStatusReportFrequency": "5m",
    "nodeStatusUpdateFrequency": "200ms",
    "oomScoreAdj": 0,
    "resolvConf": "",
    "syncFrequency": "3s",  # Also how soon a changed ConfigMap reaches a pod.
    "volumePluginDir": f"{RUN_DIR}/volume-plugins",
}


class Kubelet(Daemon):
    """The kubelet. Pods keep running while it is down."""

    def __init__(self, version):
        super().__init__(LOG_DIR / "kubelet.log")
        self._version = version
        self._lists_stale_before = 0
        self.use()

    def use(self, policy=None, scope=None, cpu_manager="none", root_dir=KUBELET_DIR, **config_fields):
        """Choose the settings of the next start. What is not given goes back to its default.

        `policy` and `scope` are the Topology Manager's. They default to the shipped `restricted`
        and `container`. Other keywords are fields of the KubeletConfiguration.
        """
        config = yaml.safe_load((MANIFESTS / "kubelet-config.yaml").read_bytes())
        chosen = {
            "topologyManagerPolicy": policy or config["topologyManagerPolicy"],
            "topologyManagerScope": scope or config["topologyManagerScope"],
            "cpuManagerPolicy": cpu_manager,
        }
        self.config = config | FOR_TESTS | chosen | config_fields
        self.root_dir = Path(root_dir)

    def configure(self, **settings):
        """Restart with the settings of `use`. The marker `kubelet(...)` saves this restart."""
        self.kill()
        self.use(**settings)
        # The kubelet refuses to start on the state of another CPU policy.
        (self.root_dir / "cpu_manager_state").unlink(missing_ok=True)
        self.start()

    def start(self):
        """Start it, and wait until it takes pods."""
        self.root_dir.mkdir(parents=True, exist_ok=True)
        config_file = self.root_dir / "config.yaml"
        config_file.write_text(yaml.safe_dump(self.config))
        self.forget_device_lists()
        self.spawn(
            *("kubelet", f"--config={config_file}", f"--kubeconfig={ADMIN_KUBECONFIG}"),
            *(f"--root-dir={self.root_dir}", f"--cert-dir={RUN_DIR}/kubelet-pki"),
            *(f"--node-ip={NODE_IP}", "--v=2", feature_gates(self._version)),
        )
        self.wait_for_log("Successfully registered node")
        self.wait_for_log('"SyncLoop ADD" source="api"')

    def restart(self):
        """Kill it and start it again with the same settings and state."""
        self.kill()
        self.start()

    def checkpoint(self):
        """Return the `Data` of its device checkpoint."""
        return json.loads(CHECKPOINT.read_bytes())["Data"]

    def forget_device_lists(self):
        """Make `healthy_devices` ignore the lists so far, because a plugin is about to start."""
        self._lists_stale_before = time.time_ns()

    def healthy_devices(self, resource):
        """Return the IDs that a plugin has listed as healthy since it or the kubelet started."""
        if not CHECKPOINT.exists() or CHECKPOINT.stat().st_mtime_ns < self._lists_stale_before:
            return []
        return sorted((self.checkpoint()["RegisteredDevices"] or {}).get(resource) or [])

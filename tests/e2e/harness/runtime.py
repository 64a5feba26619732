"""containerd, with CDI and NRI, and the one small image that needs no registry."""

import hashlib
import io
import json
import shutil
import tarfile
from pathlib import Path

import grpc
from google.protobuf.wrappers_pb2 import StringValue

from tests.e2e.harness.isolation import LOG_DIR, POD_RANGE, RUN_DIR
from tests.e2e.harness.processes import PATIENCE_SECONDS, Daemon, run
from tests.e2e.harness.programs import DEBIAN

SOCKET = "/run/containerd/containerd.sock"
NRI_SOCKET = Path("/run/nri/nri.sock")
CDI_DIR = Path("/var/run/cdi")
# The tag that the shipped examples name. Its default command waits, so it is the pause image too.
BUSYBOX = "busybox:1.36"

CONFIG = """\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{busybox}"
enable_cdi = true
cdi_spec_dirs = ["{cdi_dir}"]
restrict_oom_score_adj = true  # Root in a sandbox may lack CAP_SYS_RESOURCE.
disable_hugetlb_controller = true
disable_apparmor = true
cni.bin_dir = "{debian}/usr/lib/cni"
cni.conf_dir = "{run_dir}/cni"

[plugins."io.containerd.nri.v1.nri"]
disable = {nri_disabled}
plugin_path = "{run_dir}/nri"
"""


def _tar(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
        for name, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return buffer.getvalue()


def _busybox_image():
    program = Path(shutil.which("busybox"))
    applets = set(run(program, "--list").stdout.split()) - {"busybox"}
    layer = _tar({"bin/busybox": program.read_bytes()}, [(f"bin/{name}", "busybox") for name in applets])
    config = {
        "os": "linux",
        "architecture": run("dpkg", "--print-architecture").stdout.strip(),
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap exit TERM; sleep 1d & wait"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "Layers": ["layer.tar"], "RepoTags": [BUSYBOX]}]
    documents = {"config.json": config, "manifest.json": manifest}
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return _tar(files | {"layer.tar": layer})


class Containerd(Daemon):
    """The runtime. Containers keep running while it is down."""

    def __init__(self):
        super().__init__(LOG_DIR / "containerd.log")
        self.nri = True
        addresses = {"type": "host-local", "subnet": POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]}
        plugins = [{"type": "ptp", "ipam": addresses}]
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}
        (RUN_DIR / "cni").mkdir()
        (RUN_DIR / "cni/pods.conflist").write_text(json.dumps(network))
        CDI_DIR.mkdir()

    def start(self, nri=True):
        self.nri = nri
        NRI_SOCKET.unlink(missing_ok=True)
        config = RUN_DIR / "containerd.toml"
        places = {"cdi_dir": CDI_DIR, "debian": DEBIAN, "run_dir": RUN_DIR}
        config.write_text(CONFIG.format(busybox=BUSYBOX, nri_disabled=json.dumps(not nri), **places))
        self.spawn("containerd", "--config", config)
        self.wait_for_log("containerd successfully booted")
        self.wait_for_log("Start streaming server")  # The last step of its CRI service's start.

    def restart(self, nri=True):
        """Kill it and start it again, with or without NRI."""
        self.kill()
        self.start(nri)

    def ctr(self, *arguments):
        """Run `ctr` on the kubelet's containers and return what it prints."""
        return run("ctr", "--namespace=k8s.io", *arguments).stdout

    def load_image(self, archive):
        self.ctr("images", "import", archive)

    def load_busybox(self):
        archive = RUN_DIR / "busybox.tar"
        archive.write_bytes(_busybox_image())
        self.load_image(archive)

    def remove_pods(self):
        """Kill and remove every pod, with its network, behind the kubelet's back."""
        # A pod that is still being set up can refuse, so repeat until none is left.
        self.wait_until(lambda: not self._remove_listed_pods(), "the pods to be removed")

    def _remove_listed_pods(self):
        is_pod = 'labels."io.cri-containerd.kind"==sandbox'
        with grpc.insecure_channel(f"unix://{SOCKET}") as channel:
            remove = channel.unary_unary("/runtime.v1.RuntimeService/RemovePodSandbox")
            # The request is one string in field 1, as StringValue is.
            calls = [
                remove.future(StringValue(value=pod).SerializeToString(), PATIENCE_SECONDS)
                for pod in self.ctr("containers", "list", "--quiet", is_pod).split()
            ]
            return [call.exception() for call in calls]

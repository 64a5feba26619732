"""A made-up host, the kubelet stand-in and the agent's parts, in one short-named folder."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import yaml

from device_plugin.kubelet.face import KubeletFace
from device_plugin.model.holds import Claim, ClaimedDevice
from device_plugin.node.config_file import ConfigFile
from device_plugin.node.node import Node
from device_plugin.node.scanner import Scanner
from device_plugin.node.state import State, StateFile, for_this_boot
from device_plugin.simulate.hosts import write_host
from device_plugin.simulate.kubelet import Kubelet
from device_plugin.simulate.sandbox import paths_in
from device_plugin.simulate.sysfs import Sysfs

GAUDI = "habana.ai/gaudi"
NIC = "rdma/nic"


def eventually(condition, timeout=20):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class Rig:
    """Use it in a `with` block. `sysfs` edits the made-up host, which `host=None` leaves blank.

    `start_node` runs the ledger and the scanner in this process; `start_agent` adds the device-plugin face
    and the kubelet stand-in; `spawn` runs the installed command. `attach` starts any other part, and
    `stop_agent` stops them all, so that a second start is a restart.
    """

    def __init__(self, host="reference", config=None):
        self.folder = Path(tempfile.mkdtemp(prefix="ndp", dir="/tmp"))
        self.paths = paths_in(self.folder)
        self.config_file = self.folder / "config.yaml"
        self.log_file = self.folder / "agent.log"
        self.kubelet = Kubelet(self.paths)
        self.node = self.scanner = None
        self._running = contextlib.ExitStack()
        self._kubelet_started = False
        self.configure(config or {})
        self.sysfs = write_host(host, self.paths.host_root) if host else Sysfs(self.paths.host_root)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop_agent()
        self.kubelet.stop()
        shutil.rmtree(self.folder)

    def configure(self, config):
        self.config_file.write_text(yaml.safe_dump(config))

    def attach(self, part):
        part.start()
        self._running.callback(part.stop)
        return part

    def start_node(self, clock=time.monotonic):
        file = self._running.enter_context(contextlib.closing(StateFile(self.paths.state_dir)))
        config = ConfigFile(self.config_file)
        saved = for_this_boot(file.load() or State(), self.paths)
        self.node = Node(self.paths, config.current, file, saved, clock)
        self.scanner = self.attach(Scanner(self.node, config, saved))
        return self.node

    def start_kubelet(self):
        if not self._kubelet_started:
            self.kubelet.start()
        self._kubelet_started = True
        return self.kubelet

    def start_agent(self, clock=time.monotonic):
        """Return the kubelet stand-in, once it has every list."""
        kubelet = self.start_kubelet()
        self.start_node(clock)
        self.attach(KubeletFace(self.node, self.scanner.scan_now))
        kubelet.wait(lambda: self.node.snapshot().listings.keys() <= kubelet.lists.keys())
        return kubelet

    def stop_agent(self):
        self._running.close()
        self.kubelet.hang_up()

    def command(self, *arguments):
        flags = [
            f"--{name.replace('_', '-')}={path}" for name, path in msgspec.structs.asdict(self.paths).items()
        ]
        return [
            sys.executable,
            "-m",
            "device_plugin",
            "serve",
            f"--config={self.config_file}",
            *flags,
            *arguments,
        ]

    def spawn(self, *arguments, env=None):
        """Run `serve` as a process, with its log in `log_file` and no way to reach a cluster."""
        with self.log_file.open("ab") as log:
            process = subprocess.Popen(self.command(*arguments), stderr=log, env=env or {})
        self._running.callback(process.wait)
        self._running.callback(process.kill)
        return process

    def log(self):
        return self.log_file.read_text()

    def set_status(self, address, status):
        """Give a Gaudi card another status, and let the agent see it."""
        (self.sysfs.folder(address) / "status").write_text(f"{status}\n")
        self.scanner.scan_now()

    def reconfigure(self, config):
        """Edit the config, and let the agent see it twice, as it wants to."""
        self.configure(config)
        self.scanner.scan_now()
        self.scanner.scan_now()


def card(bus):
    return f"0000:{bus}:00.0"


def claim_of(name, *keys, admin=False):
    devices = tuple(ClaimedDevice(request="r", name=key, key=key, admin=admin) for key in keys)
    return Claim(uid=name, namespace="default", name=name, devices=devices)


class Clock:
    """The ledger's time, which a test can move on."""

    def __init__(self):
        self.ahead = 0

    def __call__(self):
        return time.monotonic() + self.ahead

"""Runs the commands in this process, with no path of this machine among their defaults."""

import json

import msgspec
from click.testing import CliRunner

from device_plugin.cli import main
from device_plugin.simulate.sandbox import paths_in


def run(paths, *arguments):
    """`paths` is a Paths, or a folder to keep them all in."""
    paths = paths if isinstance(paths, msgspec.Struct) else paths_in(paths)
    places = msgspec.structs.asdict(paths)
    env = {f"NUMA_DEVICE_PLUGIN_{name.upper()}": str(path) for name, path in places.items()}
    env |= {"COLUMNS": "80", "KUBERNETES_SERVICE_HOST": None}
    return CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)


def run_json(paths, *arguments):
    return json.loads(run(paths, *arguments, "-o", "json").stdout)


def place(rig, pod, container="main", **ids):
    """Give a pod exactly these devices, as a kubelet that ignored our advice would."""
    resources = {"cards": "habana.ai/gaudi", "nics": "rdma/nic"}
    got = {
        resources[kind]: rig.kubelet.allocate(resources[kind], [f"0000:{bus}:00.0" for bus in buses.split()])
        for kind, buses in ids.items()
    }
    rig.kubelet.record(pod, got, container)
    rig.node.refresh()


def set_card_status(rig, bus, status):
    (file,) = rig.paths.host_root.glob(f"sys/bus/pci/devices/0000:{bus}:00.0/accel/accel[0-9]/device/status")
    file.write_text(f"{status}\n")

import json
import sys
import threading

import pytest
import yaml

from device_plugin.host.nvidia import toolkit
from device_plugin.host.nvidia.driver import read_once
from tests.nvidia.conftest import MINORS
from tests.nvidia.mock import VERSION
from tests.rig import eventually
from tests.scanning import A, B, C, D, config_of, paths

LIBRARY = f"/usr/lib64/libcuda.so.{VERSION}"
UUIDS = dict(zip(MINORS, ("GPU-a", "GPU-b", "GPU-c", "GPU-d"), strict=True))
RIGHT = {UUIDS[address]: [f"/dev/nvidia{minor}"] for address, minor in MINORS.items()}


def spec(devices=RIGHT, kind="nvidia.com/gpu", library=LIBRARY, uvm_major=509):
    return {
        "cdiVersion": "0.5.0",
        "kind": kind,
        "devices": [
            {"name": name, "containerEdits": {"deviceNodes": [{"path": path} for path in nodes]}}
            for name, nodes in devices.items()
        ],
        "containerEdits": {
            "deviceNodes": [{"path": "/dev/nvidiactl"}, {"path": "/dev/nvidia-uvm", "major": uvm_major}],
            "mounts": [{"hostPath": library, "containerPath": library}],
        },
    }


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(document))


def names(node):
    return {
        key: offer.grant.cdi_devices[0] for key, offer in node.offers().items() if offer.grant.cdi_devices
    }


def named(vendor, *addresses):
    return {address: f"{vendor}/gpu={UUIDS[address]}" for address in addresses}


@pytest.fixture
def etc(gpus):
    """The toolkit's file, on a host that has a driver."""
    gpus.write("proc/driver/nvidia", version=f"NVRM version: NVIDIA UNIX Kernel Module  {VERSION}  Mon Jan 6")
    gpus.write("proc", devices="Character devices:\n509 nvidia-uvm")
    gpus.touch(LIBRARY, "/usr/lib64/libcuda.so.535.104.05")
    return gpus.root / "etc/cdi/nvidia.yaml"


class Ctk:
    """A stand-in for nvidia-ctk that prints a given spec, and records its arguments."""

    def __init__(self, folder):
        self._output, self._calls = folder / "output", folder / "calls"
        self.script = (
            f"import os, sys; open(os.environ['TMPDIR'] + '/spec', 'w');"
            f"print(*sys.argv[1:], file=open({str(self._calls)!r}, 'a'));"
            f"text = open({str(self._output)!r}).read(); print(text) if text[0] == '{{' else sys.exit(text)"
        )
        self.makes(RIGHT)

    def makes(self, devices):
        self.says(json.dumps(spec(devices, kind="nvidia.numa/gpu")))

    def says(self, text):
        self._output.write_text(text)

    def calls(self):
        return self._calls.read_text().splitlines() if self._calls.exists() else []


@pytest.fixture
def ctk(etc, gpus, tmp_path, monkeypatch):
    ctk = Ctk(tmp_path)
    gpus.touch("/usr/local/nvidia/toolkit/nvidia-ctk", "/usr/local/nvidia/toolkit/nvidia-cdi-hook")
    # A chroot needs root.
    monkeypatch.setattr(toolkit, "in_host", lambda _, command: [sys.executable, "-c", ctk.script, *command])
    return ctk


def test_auto_gives_the_toolkits_names_beside_the_nodes_and_the_variable(node, etc, ctk):
    save(etc, spec())
    assert names(node.start()) == named("nvidia.com", A, B, C, D)
    grant = node.offers()[A].grant
    assert grant.env == {"NVIDIA_VISIBLE_DEVICES": "GPU-a"}
    assert "/dev/nvidia2" in paths(grant)
    assert "CDI" not in node.notices()
    assert ctk.calls() == []


@pytest.mark.parametrize(
    ("stale", "served"),
    [
        pytest.param(
            spec(RIGHT | {"GPU-a": ["/dev/nvidia0"], "GPU-b": ["/dev/nvidia2"]}), [C, D], id="minors"
        ),
        pytest.param(spec(RIGHT | {"GPU-a": ["/dev/nvidia2", "/dev/nvidia0"]}), [B, C, D], id="one-too-many"),
        pytest.param(spec(RIGHT | {"GPU-a": ["/dev/nvidia2", "/dev/dri/card5"]}), [B, C, D], id="drm-node"),
        pytest.param(spec({"0": ["/dev/nvidia2"], "GPU-b": ["/dev/nvidia0"]}), [B], id="no-uuid"),
        pytest.param(spec(library="/usr/lib64/libcuda.so.535.104.05"), [], id="another-driver"),
        pytest.param(spec(library=f"/gone{LIBRARY}"), [], id="missing-library"),
        pytest.param(spec(uvm_major=237), [], id="major"),
        pytest.param(spec(kind="example.com/gpu"), [], id="another-kind"),
        pytest.param({"kind": "nvidia.com/gpu", "devices": "none"}, [], id="damaged"),
    ],
)
def test_a_spec_is_used_only_where_it_agrees_with_the_driver(node, etc, stale, served):
    save(etc, stale)
    assert names(node.start()) == named("nvidia.com", *served)
    assert len(node.offers()) == 4
    assert "make nvidia the default runtime" in node.notices()


def test_names_resolve_as_in_a_runtime(node, etc):
    save(etc, spec())
    save(node.cdi_dir / "nvidia.yaml", spec({"GPU-a": ["/dev/nvidia0"], "GPU-b": RIGHT["GPU-b"]}))
    assert names(node.start()) == named("nvidia.com", B, C, D)
    save(node.cdi_dir / "copy.yaml", spec({"GPU-b": RIGHT["GPU-b"]}))
    eventually(lambda: names(node) == named("nvidia.com", C, D))


def test_the_strategy_cdi_offers_only_what_a_spec_serves(node, etc):
    save(etc, spec({"GPU-a": RIGHT["GPU-a"]}))
    (offer,) = node.start("nvidia: {deviceListStrategy: cdi}").offers().values()
    assert offer.grant.cdi_devices == ("nvidia.com/gpu=GPU-a",)
    assert offer.grant.env == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert "no CDI spec fits it" in node.scan().not_offered[B]


def test_the_strategy_envvar_leaves_cdi_alone(node, etc, ctk):
    save(etc, spec({"GPU-a": RIGHT["GPU-a"]}))
    assert (names(node.start("nvidia: {deviceListStrategy: envvar}")), ctk.calls()) == ({}, [])
    assert "CDI" not in node.notices()


def test_a_spec_is_made_once_and_before_the_first_list(node, ctk):
    assert names(node.start()) == named("nvidia.numa", A, B, C, D)
    assert [path.name for path in node.cdi_dir.iterdir()] == ["nvidia.numa.json"]
    assert json.loads((node.cdi_dir / "nvidia.numa.json").read_text()) == spec(kind="nvidia.numa/gpu")
    node.restart()
    assert names(node) == named("nvidia.numa", A, B, C, D)
    assert ctk.calls() == [
        "/usr/local/nvidia/toolkit/nvidia-ctk cdi generate --format=json --vendor=nvidia.numa "
        "--device-name-strategy=uuid --driver-root=/ "
        "--nvidia-ctk-path=/usr/local/nvidia/toolkit/nvidia-cdi-hook"
    ]


def test_a_reload_removes_stale_entries_even_if_no_new_spec_can_be_made(node, gpus, ctk):
    node.start()
    ctk.says("failed to initialize NVML")
    gpus.nvidia(A, minor=0, uuid="GPU-a")
    gpus.nvidia(B, minor=2, uuid="GPU-b")
    eventually(lambda: "failed to initialize NVML" in node.notices() and names(node).keys() == {C, D})
    own = node.cdi_dir / "nvidia.numa.json"
    eventually(
        lambda: [device["name"] for device in json.loads(own.read_text())["devices"]] == ["GPU-c", "GPU-d"]
    )
    ctk.makes(RIGHT | {"GPU-a": ["/dev/nvidia0"], "GPU-b": ["/dev/nvidia2"]})
    eventually(lambda: names(node) == named("nvidia.numa", A, B, C, D))


def test_a_mig_change_makes_a_new_spec(node, nvml, ctk):
    node.start()
    (uuid,) = nvml.mig(B, "7g.80gb")
    ctk.makes(
        RIGHT | {uuid: ["/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap12", "/dev/nvidia-caps/nvidia-cap13"]}
    )
    eventually(lambda: names(node).get(f"{B}/gi1-ci0") == f"nvidia.numa/gpu={uuid}")


def test_one_look_makes_no_spec(gpus, ctk, tmp_path):
    report = read_once(gpus.root, config_of(), tmp_path / "cdi")
    assert (report.cdi_devices, ctk.calls(), (tmp_path / "cdi").exists()) == ({}, [], False)


def test_a_gpu_is_not_offered_until_the_search_for_its_name_has_ended(gpus, node, monkeypatch):
    may_end = threading.Event()

    def slow_search(*_, **__):
        may_end.wait()
        return toolkit.Names({uuid: f"nvidia.com/gpu={uuid}" for uuid in UUIDS.values()})

    monkeypatch.setattr(toolkit, "find_names", slow_search)
    node.start(settle=False)
    eventually(node.notices)
    assert node.offers() == {}
    may_end.set()
    eventually(node.offers)
    assert names(node) == named("nvidia.com", A, B, C, D)


def test_a_gpu_without_a_name_waits_for_the_operators_toolkit(gpus, node, make_nvml):
    make_nvml(gpus.root, driver_root="/run/nvidia/driver")
    gpus.touch("/run/nvidia/validations/driver-ready")
    assert node.start().offers() == {}
    gpus.touch("/run/nvidia/validations/toolkit-ready")
    eventually(lambda: len(node.offers()) == 4)


def test_a_gpu_waits_for_the_operators_toolkit_before_its_library_is_found(gpus, node):
    gpus.touch("/run/nvidia/validations/.driver-ctr-ready")
    assert node.start().offers() == {}

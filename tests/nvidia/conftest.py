import threading

import pytest

from device_plugin.host.nvidia import cdi_names, children, supervisor, xids
from device_plugin.host.nvidia.driver import NvidiaDriver
from device_plugin.host.scan import read_host
from device_plugin.node.inventory import inventory
from device_plugin.vendors import nvidia
from tests.nvidia import mock
from tests.scanning import A, B, C, D, config_of

MINORS = {A: 2, B: 0, C: 3, D: 1}  # Never the order of the bus.
PATIENCE = 30  # Only a failing test waits this long.


class Node:
    """Does what the agent does with the driver: scans with its report, and keeps each device's memory."""

    def __init__(self, root, cdi_dir):
        self.root, self.cdi_dir = root, cdi_dir
        self.changed = threading.Event()
        self.driver = NvidiaDriver(root, cdi_dir, self.changed.set)
        self.config = config_of()
        self.memories = {}

    def start(self, config="", labels=None, *, settle=True):
        self.config = config_of(config)
        self.label(labels or {})
        if settle:
            assert self.driver.settle(PATIENCE)
        return self

    def restart(self):
        self.driver.close()
        self.driver = NvidiaDriver(self.root, self.cdi_dir, self.changed.set)
        for memory in self.memories.values():
            self.driver.recall(memory)
        self.start()

    def label(self, labels):
        self.driver.update(self.config, wanted=True, node_labels=labels)

    def host(self):
        return read_host(self.root, self.config, nvidia=self.driver.report)

    def scan(self):
        return inventory(self.host(), self.config)

    def offers(self):
        return {offer.device.key: offer for offer in self.scan().offers}

    def faults(self):
        host, faults = self.host(), {}
        for offer in inventory(host, self.config).offers:
            key = offer.device.key
            reading = nvidia.health(host, offer.device, self.memories.get(key, {}))
            self.memories[key] = reading.memory
            faults |= {key: reading.fault} if reading.fault else {}
        return faults

    def notices(self):
        return "\n".join(self.driver.report.notices)


@pytest.fixture
def gpus(sysfs):
    for number, (address, minor) in enumerate(MINORS.items()):
        sysfs.nvidia(address, minor=minor, uuid=f"GPU-{'abcd'[number]}", numa_node=number // 2)
    return sysfs


@pytest.fixture
def make_nvml():
    if not mock.has_compiler():
        pytest.skip("the mock NVML library is C, and this machine has no cc")
    return mock.MockNvml


@pytest.fixture
def nvml(gpus, make_nvml):
    return make_nvml(gpus.root)


@pytest.fixture
def node(sysfs, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(children, "CHECKUP_SECONDS", 0.05)
    monkeypatch.setattr(children, "RETRY_SECONDS", 0.3)
    monkeypatch.setattr(cdi_names, "RETRY_SECONDS", 0.3)
    monkeypatch.setattr(xids, "VERDICT_SECONDS", 0.1)
    node = Node(sysfs.root, tmp_path / "cdi")
    yield node
    node.driver.close()


@pytest.fixture(autouse=True)
def nothing_fails_in_the_background(caplog):
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelname != "INFO"]

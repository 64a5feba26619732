"""From a change on the host to the kubelet's new list."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import shapes
from benchmarks.shapes import NVIDIA
from benchmarks.stage import agent
from benchmarks.table import Table, alone
from device_plugin.simulate.hosts import REFERENCE_CARDS
from tests.rig import GAUDI, NIC

# Seconds between two faults. Eight of them fall evenly over the agent's polling period of 1 s.
STAGGER = 0.125
PATIENCE = 60


def run():
    rows = []
    for name, shape, resource, fault in (
        ("Gaudi status", shapes.gaudi(), GAUDI, _status),
        ("NIC link", shapes.gaudi(), NIC, _link),
        ("Card off the bus", shapes.gaudi(), GAUDI, _off_the_bus),
        ("Fatal Xid", shapes.switch_fabric(8), NVIDIA, _xid),
    ):
        with agent(shape, [resource]) as stage:
            detect, recover = (_slowest(stage, resource, fault, well) for well in (False, True))
        rows += [
            alone(f"{name}: detected", detect, "s", at_most=2),
            alone(f"{name}: back", recover, "s", at_most=30),
        ]
    with agent(shapes.gaudi(), [GAUDI]) as stage:
        rows.append(alone("Config edit: applied", _reload(stage), "s", at_most=5))
    yield Table("Health and reload: the slowest of 8 devices", rows)


def _slowest(stage, resource, change, well):
    kubelet = stage.kubelet

    def wait_for(id, began):
        kubelet.wait(lambda: (id in kubelet.healthy(resource)) == well, PATIENCE)
        return time.perf_counter() - began

    with ThreadPoolExecutor(8) as waiters:
        waits = []
        for id in sorted(kubelet.lists[resource]):
            began = time.perf_counter()
            change(stage, id, well)
            waits.append(waiters.submit(wait_for, id, began))
            time.sleep(STAGGER)
        return max(wait.result() for wait in waits)


def _status(stage, address, well):
    stage.sysfs.write(stage.sysfs.folder(address), status="Operational" if well else "Malfunction")


def _link(stage, address, well):
    folder = stage.sysfs.folder(address)
    (interface,), (port,) = folder.glob("net/*"), folder.glob("infiniband/*/ports/1")
    stage.sysfs.write(interface, carrier=int(well), operstate="up" if well else "down")
    stage.sysfs.write(port, state="4: ACTIVE" if well else "1: DOWN")


def _off_the_bus(stage, address, well):
    if not well:
        stage.sysfs.remove(address)
        return
    _, index, module, node = next(card for card in REFERENCE_CARDS if card[0] == int(address[5:7], 16))
    stage.sysfs.gaudi(address, index=index, module=module, numa_node=node)


def _xid(stage, uuid, well):
    address = next(address for address, gpu in stage.nvml.gpus.items() if gpu.uuid == uuid)
    if well:
        stage.nvml.reset(address)
    else:
        stage.nvml.xid(address, 79, recovery_action=1)


def _reload(stage):
    kubelet, times = stage.kubelet, []
    for address in sorted(kubelet.healthy(GAUDI))[:2]:  # The second comes just after a look: the worst time.
        began = time.perf_counter()
        stage.configure({"cordon": [address]})
        kubelet.wait(lambda address=address: address not in kubelet.healthy(GAUDI))
        times.append(time.perf_counter() - began)
    return max(times)

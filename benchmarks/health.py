"""From a change on the host to the kubelet's new list."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import shapes
from benchmarks.shapes import NVIDIA
from benchmarks.stage import agent
from benchmarks.table import Table, alone
from device_plugin.node import scanner
from device_plugin.simulate.hosts import REFERENCE_CARDS
from tests.rig import GAUDI, NIC

# Seconds between two faults. Eight of them fall evenly over the agent's polling period.
STAGGER = scanner.PERIOD / 8
PATIENCE = 60


def run():
    """The agents mostly sleep, so all the cases run at once."""
    faults = (
        ("Gaudi status", shapes.gaudi(), GAUDI, _status),
        ("NIC link", shapes.gaudi(), NIC, _link),
        ("Card off the bus", shapes.gaudi(), GAUDI, _off_the_bus),
        ("Fatal Xid", shapes.switch_fabric(8), NVIDIA, _xid),
    )
    with contextlib.ExitStack() as running, ThreadPoolExecutor(len(faults)) as cases:
        stages = [running.enter_context(agent(shape, [resource])) for _, shape, resource, _ in faults]
        edited = running.enter_context(agent(shapes.gaudi(), [GAUDI]))
        results = cases.map(_fault_and_recovery, stages, faults)
        reload = alone("Config edit: applied", _reload(edited), "s", at_most=5)
        rows = [row for pair in results for row in pair]
    yield Table("Health, the slowest of 8 devices, and reload", [*rows, reload])


def _fault_and_recovery(stage, fault):
    name, _, resource, change = fault
    return (
        alone(f"{name}: detected", _slowest(stage, resource, change, well=False), "s", at_most=2),
        alone(f"{name}: back", _slowest(stage, resource, change, well=True), "s", at_most=30),
    )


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

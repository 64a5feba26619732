"""Memory with DRA, NRI and metrics all on, over 10,000 allocations."""

from benchmarks import shapes
from benchmarks.cluster import Cluster
from benchmarks.table import Table, alone
from tests.dra.driver import card
from tests.rig import GAUDI, NIC

PODS = 5000  # Each with two allocations.
WARM_UP = 200
MIB = 2**20


def run():
    with Cluster(shapes.gaudi(), {"cpu": {"enabled": True}}) as cluster:
        stage = cluster.stage
        stage.kubelet.admit("stays", {GAUDI: 1, NIC: 1})  # Packing then keeps the pods off the claims' card.
        _pods(cluster, range(WARM_UP))
        before = stage.memory(), stage.count("task"), stage.count("fd")
        _pods(cluster, range(WARM_UP, WARM_UP + PODS // 2))
        halfway = stage.memory()
        _pods(cluster, range(WARM_UP + PODS // 2, WARM_UP + PODS))
        rows = [
            alone("Resident memory at the end", stage.memory(), "MiB", at_most=75 * MIB),
            alone("Memory gained in the first half", halfway - before[0], "MiB"),
            alone("Memory gained in the second half", stage.memory() - halfway, "MiB", at_most=MIB),
            alone(f"Threads gained, from {before[1]}", stage.count("task") - before[1], ""),
            alone(f"Descriptors gained, from {before[2]}", stage.count("fd") - before[2], ""),
        ]
    yield Table(f"DRA, NRI and metrics all on, over {2 * PODS:,} allocations", rows)


def _pods(cluster, numbers):
    """Every twentieth pod brings a container in the runtime, a claim and a scrape."""
    kubelet, runtime = cluster.stage.kubelet, cluster.runtime
    for number in numbers:
        kubelet.admit(f"pod-{number}", {GAUDI: 1, NIC: 1})
        kubelet.remove(f"pod-{number}")
        if number % 20 == 0:
            cluster.prepare(f"claim-{number}", [card("db")])
            sandbox = runtime.run_pod(f"pod-claim-{number}")
            runtime.start_container(runtime.create_container(sandbox))
            cluster.scrape()
            cluster.unprepare(f"claim-{number}")
            runtime.delete_pod(sandbox)
    cluster.stage.rest()

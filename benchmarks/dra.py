"""Prepare, an idle agent's writes, and the IMEX controller, against a stand-in for the API server."""

import time
from statistics import median

from benchmarks import shapes
from benchmarks.cluster import Cluster
from benchmarks.table import Table, alone, growth
from tests.dra import controller_load

CALLS = 30
IDLE_SECONDS = 12  # Past one full scan of the host.
CONTROLLER_RUNS = 5


def run():
    yield Table("DRA, with 8 cards and 8 NICs", list(_one_node()))
    yield Table("Ten times the size: 250 prepared claims", list(_many_claims()), floor="At 25")
    yield Table("The IMEX controller: 1,000 Node objects", list(_controller()), floor="At 100")


def _one_node():
    with Cluster(shapes.gaudi()) as cluster:
        cards, nics = (list(cluster.driver.devices(kind)) for kind in ("gaudi", "nic"))
        for what, devices in (("1 card", cards[:1]), ("8 cards and 8 NICs", cards + nics)):
            times = [_cycle(cluster, f"of-{len(devices)}-{number}", devices) for number in range(CALLS)]
            for verb, own in zip(("Prepare", "Unprepare"), zip(*times, strict=True), strict=True):
                yield alone(f"{verb}, {what}", median(own), "ms")
        cluster.prepare("stays", cards[:1])
        cluster.stage.rest()
        writes, cpu = len(cluster.api.writes), cluster.stage.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        yield alone(
            f"API writes in {IDLE_SECONDS} idle seconds", len(cluster.api.writes) - writes, "", at_most=0
        )
        idle = (cluster.stage.cpu_seconds() - cpu) / IDLE_SECONDS
        yield alone("Idle CPU with DRA, NRI and metrics on, of one core", idle, "%")


def _many_claims():
    shape = shapes.plain(8)
    with Cluster(shape, shapes.replicas(32)) as usual, Cluster(shape, shapes.replicas(320)) as large:
        for cluster, count in ((usual, 25), (large, 250)):
            for number, device in enumerate(list(cluster.driver.devices("gpu"))[:count]):
                cluster.prepare(f"held-{number}", [device])
            cluster.stage.rest()
        last = {cluster: list(cluster.driver.devices("gpu"))[-1:] for cluster in (large, usual)}
        times = [[_cycle(cluster, f"one-{n}", last[cluster]) for cluster in last] for n in range(CALLS)]
    for place, verb in enumerate(("Prepare", "Unprepare")):
        yield growth(f"{verb} of one more", *(median(t[side][place] for t in times) for side in (0, 1)), "ms")


def _cycle(cluster, name, devices):
    return cluster.prepare(name, devices), cluster.unprepare(name)


def _controller():
    runs = [[controller_load.measure(nodes) for nodes in (100, 1000)] for _ in range(CONTROLLER_RUNS)]
    usual, large = (
        {key: median(run[key] for run in size) for key in size[0]} for size in zip(*runs, strict=True)
    )
    for figure, key in (("First request to all pools", "first_reconcile"), ("A new domain's pool", "join")):
        yield growth(figure, large[f"{key}_seconds"], usual[f"{key}_seconds"], "ms")
    yield growth("Peak memory", large["peak_rss_mib"] * 2**20, usual["peak_rss_mib"] * 2**20, "MiB")

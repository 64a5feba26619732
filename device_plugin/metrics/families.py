"""The metrics, worked out from the node's snapshot at each scrape."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from device_plugin.metrics.timing import BOUNDS, Tally
from device_plugin.model.report import DeviceReport, PodName, Report, State
from device_plugin.node.cpus import CpuView
from device_plugin.node.node import Node
from device_plugin.node.reporting import report

PREFIX = "numa_device_plugin_"

Samples = Mapping[tuple[str, ...], float]


class _Scrape(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def exposition(node: Node, tallies: Mapping[str, Tally]) -> bytes:
    snapshot = node.snapshot()
    now = report(snapshot, node.paths)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Scrape([*_devices(now), *_pools(now), *_agent(now, snapshot.cpus), *_rpcs(tallies)]))
    return generate_latest(registry)


def _devices(now: Report) -> Iterator[Metric]:
    offered = [device for device in now.devices if device.resource]
    yield _gauge(
        "device_healthy",
        "0 while the device has a fault, else 1.",
        ["device", "resource", "numa_node", "model"],
        {(d.key, d.resource or "", _node(d), d.model): d.state != "unhealthy" for d in offered},
    )
    yield _gauge(
        "device_holder",
        "1 for each container that holds the device.",
        ["device", "resource", "api", "namespace", "pod", "container"],
        {
            (device.key, device.resource or "", holder.api, *_pod(holder.pod), holder.container or ""): 1
            for device in now.devices
            for holder in device.holders
            if holder.pod
        },
    )
    yield _gauge(
        "container_misaligned",
        "1 if the container's cards, NICs or CPUs are further apart than this host requires, else 0.",
        ["namespace", "pod", "container"],
        {(*_pod(c.pod), c.container or ""): not c.aligned for c in now.containers if c.aligned is not None},
    )


def _pools(now: Report) -> Iterator[Metric]:
    pools: dict[str, list[DeviceReport]] = {}
    free: Counter[tuple[str, ...]] = Counter()
    for device in now.devices:
        if device.resource:
            pools.setdefault(device.resource, []).append(device)
            free[device.resource, _node(device)] += device.free
    yield _gauge(
        "devices",
        "Devices in each state.",
        ["resource", "state"],
        {
            (resource, state): sum(device.state == state for device in pool)
            for resource, pool in pools.items()
            for state in get_args(State)
            if state != "not-offered"
        },
    )
    yield _gauge("free_devices", "Devices or replicas that a pod could get.", ["resource", "numa_node"], free)
    yield _gauge(
        "fragmentation_ratio",
        "How far the largest free set on a NUMA node falls short of what repacking gives, from 0 to 1.",
        ["resource"],
        {(resource,): _fragmentation(pool) for resource, pool in pools.items()},
    )


def _fragmentation(pool: Sequence[DeviceReport]) -> float:
    free: Counter[int | None] = Counter()
    room: Counter[int | None] = Counter()
    for device in pool:
        free[device.numa_node] += device.free
        room[device.numa_node] += device.replicas if device.state == "healthy" else 0
    possible = min(free.total(), max(room.values()))
    return 1 - max(free.values()) / possible if possible else 0


def _agent(now: Report, cpus: CpuView) -> Iterator[Metric]:
    uses = {"exclusive": cpus.exclusive, "free": cpus.offered - cpus.exclusive, "reserved": cpus.reserved}
    counts: Samples = {(use,): len(each) for use, each in uses.items() if now.cpus.enabled}
    yield _gauge("cpus", "CPUs in each use, where exclusive CPUs are on.", ["use"], counts)
    yield _gauge(
        "notices", "Conditions that need an operator; `status` lists them.", [], {(): len(now.notices)}
    )
    yield _gauge("build_info", "Always 1.", ["version"], {(now.version,): 1})


def _rpcs(tallies: Mapping[str, Tally]) -> Iterator[Metric]:
    times = HistogramMetricFamily(
        f"{PREFIX}rpc_duration_seconds", "Time taken to answer the kubelet.", labels=["method"]
    )
    failures = CounterMetricFamily(
        f"{PREFIX}rpc_failures", "Calls answered with an error.", labels=["method"]
    )
    for method, tally in sorted(tallies.items()):
        buckets = zip([*map(str, BOUNDS), "+Inf"], itertools.accumulate(tally.counts), strict=True)
        times.add_metric([method], list(buckets), tally.seconds)
        failures.add_metric([method], tally.failures)
    yield times
    yield failures


def _gauge(name: str, meaning: str, labels: Sequence[str], samples: Samples) -> Metric:
    gauge = GaugeMetricFamily(PREFIX + name, meaning, labels=labels)
    for values, number in samples.items():
        gauge.add_metric(values, number)
    return gauge


def _node(device: DeviceReport) -> str:
    return "" if device.numa_node is None else str(device.numa_node)


def _pod(pod: PodName) -> tuple[str, str]:
    return pod.namespace or "", pod.name or pod.uid

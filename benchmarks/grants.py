"""Allocate and PreStartContainer beside the floor, with 8 cards and 8 NICs."""

import random
from statistics import median

from benchmarks import shapes
from benchmarks.stage import agent, allocation, empty_plugin, in_turns, pre_start
from benchmarks.table import Table, against
from tests.rig import NIC

CALLS = 300


def run():
    chance, rows = random.Random(0), []
    with empty_plugin() as floor:
        for shape in (shapes.gaudi(), shapes.switch_fabric(8)):
            with agent(shape, [shape.resource, NIC]) as stage:
                kubelet = stage.kubelet
                for resource in (shape.resource, NIC):
                    ids, plugin = sorted(kubelet.healthy(resource)), kubelet.plugins[resource]
                    for size in (1, 4, 8):
                        requests = [allocation(chance.sample(ids, size)) for _ in range(CALLS)]
                        times = map(median, in_turns((plugin.Allocate, floor.Allocate), requests))
                        figure = f"Allocate, {shape.name}, {size} `{resource}`"
                        rows.append(against(figure, *times, "ms", at_most=1.5))
                request = pre_start(kubelet.admit("pod", {shape.resource: 8})[shape.resource].ids)
                calls = kubelet.plugins[shape.resource].PreStartContainer, floor.PreStartContainer
                times = map(median, in_turns(calls, [request] * 40))
                rows.append(against(f"PreStartContainer, {shape.name}, with its scan", *times, "ms"))
    yield Table("Allocate and PreStartContainer", rows)

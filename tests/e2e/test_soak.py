"""Seeded faults while pods come and go. `make soak` runs the long form: see docs/reliability.md."""

import collections
import contextlib
import os
import random
import re
import time
from datetime import datetime, timedelta

import pytest

from tests.e2e.harness import container, wait_until
from tests.e2e.harness.monitor import Monitor
from tests.e2e.harness.witness import Witness
from tests.e2e.soak.faults import ROUND, Faults, plan
from tests.e2e.soak.relay import Relay
from tests.e2e.soak.traffic import GAUDI, NIC, Traffic, templates

SEED = int(os.environ.get("SOAK_SEED") or 1)
FAULTS = int(os.environ.get("SOAK_FAULTS") or 0)
POLLER = os.environ.get("SOAK_POLLER") == "1"
# The short form leaves out the one slow fault.
SHORT_FORM = [name for name in ROUND if name != "kill the API server"]

STEADY = {
    "steady-limit": {"limits": {GAUDI: 1, NIC: 1}},
    "steady-claim": {"templates": ["card"]},
    "steady-cpu": {"templates": ["cpu"]},
}
# A restarted kubelet fails this one unless a plugin has sent its list by then. So its losses are counted.
WITH_INIT = {"limits": {NIC: 1}, "init": [container("first", {NIC: 1}, command="true")]}


def take_everything(cluster, witness, name, **wants):
    pod = cluster.run_pod(name, **wants)
    devices = witness.look()[name].devices
    pod.delete()
    return collections.Counter(re.sub(r"\d+", "", node) for node in devices)


def is_alone_on_its_cpu(witness):
    running = witness.look()
    own = running.pop("steady-cpu").cpus()
    with contextlib.suppress(ProcessLookupError):
        return len(own) == 1 and all(own.isdisjoint(each.cpus()) for each in running.values())
    return False


def containers_by_api(witness):
    return {api: sum(f"-{api}" in each.pod for each in witness.seen.copy()) for api in ("limit", "claim")}


def race_in(kubelet):
    """Return the ms from a kubelet's socket to both of our lists, and to its check of the pods."""

    def first(text):
        kubelet.wait_for_log(text)
        line = next(line for line in kubelet.log_since_start.splitlines() if text in line)
        return datetime.strptime(line.split()[1], "%H:%M:%S.%f")

    listed = max(first(f'device updates for resource" resourceName="{name}"') for name in (GAUDI, NIC))
    began = first("Starting device plugin registration server")
    return tuple((end - began) // timedelta(milliseconds=1) for end in (listed, first('"SyncLoop ADD"')))


@pytest.mark.dra
@pytest.mark.kubelet(policy="best-effort")
def test_faults_give_no_device_twice_disturb_no_pod_and_lose_nothing(agent, cluster, tmp_path, capsys):
    dice, began = random.Random(SEED), time.monotonic()
    names = plan(FAULTS, dice) if FAULTS else dice.sample(SHORT_FORM, len(SHORT_FORM))
    monitor, init_fates = Monitor(cluster.kubelet), collections.Counter()
    races = []
    with contextlib.ExitStack() as stack:
        witness, relay = stack.enter_context(Witness()), stack.enter_context(Relay(tmp_path))
        faults = stack.enter_context(contextlib.closing(Faults(cluster, agent, relay, dice)))
        cluster.apply(*templates())
        cluster.wait_for_allocatable(NIC, 8)
        agent.wait_for_log("registered the DRA driver")
        with_init = cluster.create_pod("with-init", **WITH_INIT)
        for pod in [cluster.create_pod(name, **wants) for name, wants in STEADY.items()]:
            pod.wait_running()
        steady = {name: witness.look()[name] for name in STEADY}
        ids = {name: cluster.pod(name).container_ids() for name in STEADY}

        with Traffic(cluster, witness, random.Random(SEED), tmp_path) as traffic:
            if POLLER:
                stack.enter_context(monitor)
            for number, name in enumerate(names, 1):
                was_running = with_init.phase == "Running"
                faults.inject(name)
                where = f"after fault {number} of seed {SEED} ({name})"
                assert not witness.clashes, where
                assert not traffic.disturbed, where
                assert steady.items() <= witness.look().items(), where
                denied = f'"default/{with_init.name}" reason="UnexpectedAdmissionError"'
                is_lost = denied in cluster.kubelet.log_since_start
                if was_running and "kubelet" in name:
                    init_fates[f"{name}: {'failed' if is_lost else 'kept'}"] += 1
                if name == "kill the kubelet":
                    races.append(race_in(cluster.kubelet))
                if is_lost or with_init.phase == "Failed":
                    assert not was_running or denied in cluster.kubelet.log, where
                    with_init.delete(force=True)
                    with_init = cluster.create_pod(f"with-init-{number}", **WITH_INIT)
                if number % 10 == 0:
                    wait_until(lambda: is_alone_on_its_cpu(witness), f"an exclusive CPU {where}")
            wait_until(lambda: min(containers_by_api(witness).values()) > 1, "new pods through both APIs")

        assert {name: cluster.pod(name).container_ids() for name in STEADY} == ids
        for pod in cluster.pods():
            cluster.delete("Pod", pod.name, grace=1)
        wait_until(lambda: not cluster.pods() and not witness.look(), "the pods to go")
        cluster.wait_for_allocatable(GAUDI, 8)
        cluster.wait_for_allocatable(NIC, 8)
        everything = {"accel": 8, "accel_controlD": 8, "uverbs": 16, "umad": 8}
        assert take_everything(cluster, witness, "all-limit", limits={GAUDI: 8, NIC: 8}) == everything
        assert take_everything(cluster, witness, "all-claim", templates=["all", "cpu"]) == everything

    logs = faults.agent_logs
    figures = {
        "faults": dict(collections.Counter(names)),
        "seconds": round(time.monotonic() - began),
        "containers that ran": containers_by_api(witness),
        "pods that failed before they ran": dict(traffic.refusals),
        "the pod with an init container": dict(sorted(init_fates.items())),
        "ms from kubelet.sock to our lists, and to its pods": sorted(races),
        "starts that waited for a deleted pod": logs.count("Waiting, as the last holder"),
        "List calls": monitor.calls,
        "offers of a running pod's device": logs.count("which a running pod holds"),
        "second grants refused": logs.count("picked it twice") + logs.count("is also held by"),
    }
    if FAULTS:
        with capsys.disabled():
            print(f"\nSeed {SEED}", *(f"{name}: {value}" for name, value in figures.items()), sep="\n  ")
    assert not witness.clashes
    assert not traffic.disturbed
    assert re.findall(r".*(?:ERROR|CRITICAL|Traceback).*", logs) == []

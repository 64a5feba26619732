"""Times the IMEX controller on made-up Node objects: `python -m tests.dra.controller_load 100 1000`."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from device_plugin.dra.imex import LABELS
from tests.dra.api_server import ApiServer
from tests.rig import eventually

NODES_PER_DOMAIN = 18  # As in an NVL72 rack.


def add_node(api, name, *domain):
    api.put("nodes", {"metadata": {"name": name, "labels": dict(zip(LABELS, domain, strict=False))}})


def measure(node_count):
    """Run the real command against the API stand-in, whose own work is part of both times."""
    domains = -(-node_count // NODES_PER_DOMAIN)
    with ApiServer() as api, tempfile.TemporaryDirectory() as folder:
        for number in range(node_count):
            add_node(api, f"node{number}", "cluster", str(number // NODES_PER_DOMAIN))
        kubeconfig = api.write_kubeconfig(Path(folder, "kubeconfig"))
        command = [sys.executable, "-m", "device_plugin", "controller", f"--kubeconfig={kubeconfig}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, env={}) as process:

            def seconds_until_pools(count):
                began = time.perf_counter()
                while len(api.writes) < count:
                    assert process.poll() is None, "the controller has exited"
                    time.sleep(0.001)
                return time.perf_counter() - began

            try:
                eventually(lambda: api.requests)
                first = seconds_until_pools(domains)
                time.sleep(1)  # Its watch is still bringing back the slices that it wrote.
                add_node(api, "late", "cluster", "late")
                join = seconds_until_pools(domains + 1)
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            finally:
                process.kill()
        return {
            "nodes": node_count,
            "domains": domains,
            "first_reconcile_seconds": round(first, 4),
            "join_seconds": round(join, 4),
            "peak_rss_mib": round(int(peak[1]) / 1024, 1),
            "writes": len(api.writes),
        }


if __name__ == "__main__":
    for count in sys.argv[1:]:
        print(json.dumps(measure(int(count))))

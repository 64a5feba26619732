"""The shipped liveness probe restarts a stuck agent, and never one that only lacks its port."""

import contextlib
import http.server
import socket
import subprocess
import threading
from pathlib import Path

import pytest
import yaml

from device_plugin.metrics import Metrics
from tests.operating.test_signals import fetch
from tests.rig import eventually

MANIFEST = Path(__file__).parents[2] / "manifests/numa-device-plugin.yaml"


def passes(port):
    objects = filter(None, yaml.safe_load_all(MANIFEST.read_text()))
    (daemon_set,) = (each for each in objects if each["kind"] == "DaemonSet")
    (agent,) = daemon_set["spec"]["template"]["spec"]["containers"]
    shipped = str(agent["ports"][0]["containerPort"])
    command = [word.replace(shipped, str(port)) for word in agent["livenessProbe"]["exec"]["command"]]
    return subprocess.run(command, capture_output=True, timeout=20, check=False).returncode == 0


@pytest.mark.parametrize("alive", [True, False])
def test_it_follows_the_agents_own_verdict(rig, alive):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    rig.attach(Metrics(rig.start_node(), f"127.0.0.1:{port}", alive=lambda: alive, ready=lambda: False))
    eventually(lambda: fetch(port, "/healthz"))
    assert passes(port) == alive


def test_it_passes_while_another_server_has_the_port():
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    with contextlib.closing(server.socket):
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert passes(server.server_port)


def test_it_passes_while_the_port_is_taken_and_refuses_connections():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        assert passes(holder.getsockname()[1])

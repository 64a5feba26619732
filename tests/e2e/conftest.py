"""Fixtures and markers of the end-to-end tests. `tests/e2e/harness` says how to run them."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.e2e.harness import MANIFESTS, Agent, Cluster
from tests.e2e.harness import image as shipped_image
from tests.e2e.harness.agent import grant_shipped_rights
from tests.e2e.harness.isolation import LOG_DIR
from tests.e2e.harness.programs import serves_dra

VERSION = os.environ.get("E2E_KUBERNETES")
MARKERS = (
    "every_version: also runs on the oldest Kubernetes by default",
    "dra: needs resource.k8s.io/v1, so is deselected before Kubernetes 1.34",
    "kubelet(policy, scope, cpu_manager, root_dir, **fields): how this test's kubelet starts",
)
LOG_LINES_SHOWN = 60


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def _part_of(items):
    """Return the tests of this run. Two clusters share those of one version as `even` and `odd`."""
    possible = [item for item in items if serves_dra(VERSION) or not item.get_closest_marker("dra")]
    marked = [item for item in possible if item.get_closest_marker("every_version")]
    parts = {"all": possible, "even": possible[::2], "odd": possible[1::2], "every_version": marked}
    return parts[os.environ["E2E_PART"]]


def _needs_image(item):
    return "image" in item.fixturenames


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not VERSION:
        return
    chosen = _part_of(items)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    # Tests of the image go last, so that it is built while the others run.
    items[:] = sorted(chosen, key=_needs_image)
    if any(map(_needs_image, items)) and not config.option.collectonly:
        shipped_image.request()


def _evidence(cluster):
    """Yield (title, text) of what explains a failure, before the clean-up removes it."""
    kept = Path(tempfile.mkdtemp(prefix="numa-e2e-logs-"))
    shutil.copytree(LOG_DIR, kept, dirs_exist_ok=True)
    for log in [*LOG_DIR.glob("agent.log"), *Path("/var/log/pods").glob("*/*/*.log")]:
        if lines := log.read_text(errors="replace").splitlines():
            yield str(log), "\n".join(lines[-LOG_LINES_SHOWN:])
    if cluster.apiserver.running:
        warnings = ("events", "--field-selector=type=Warning,reason!=MissingClusterDNS")
        for query in (("pods", "--output=wide"), warnings):
            yield query[0], cluster.kubectl("get", *query, "--all-namespaces", check=False)
    yield "full logs", str(kept)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when != "teardown" and "cluster" in getattr(item, "funcargs", {}):
        report.sections.extend(_evidence(item.funcargs["cluster"]))
    return report


@pytest.fixture(scope="session")
def control_plane():
    """The one `Cluster` of the run. Its daemons end with the namespaces."""
    if not VERSION:
        pytest.fail("This test needs a cluster. Run it with python -m tests.e2e.harness.", False)
    return Cluster(VERSION)


@pytest.fixture
def cluster(control_plane, request):
    """A `Cluster` with no objects, and a new node whose kubelet has no state."""
    marker = request.node.get_closest_marker("kubelet")
    try:
        control_plane.boot_node(**(marker.kwargs if marker else {}))
        yield control_plane
    finally:
        control_plane.wipe()


@pytest.fixture
def agent(cluster, tmp_path_factory):
    """An `Agent` that is not started yet. It has the shipped rights and DeviceClasses."""
    grant_shipped_rights(cluster)
    if cluster.serves_dra:
        cluster.apply(MANIFESTS / "device-classes.yaml")
    agent = Agent(cluster, tmp_path_factory.mktemp("agent"))
    yield agent
    agent.kill_with_children()
    agent.log_file.unlink()


@pytest.fixture(scope="session")
def image(control_plane):
    """The name of the image built from the shipped Dockerfile, which the node now has."""
    control_plane.containerd.load_image(shipped_image.wait_for_archive())
    return shipped_image.name()

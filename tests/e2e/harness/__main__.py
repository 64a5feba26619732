"""Runs pytest inside the namespaces of one cluster after another, or of two at a time."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.harness import image, isolation, programs
from tests.e2e.harness.processes import python_calling
from tests.e2e.harness.programs import KUBERNETES_VERSIONS, REPOSITORY
from tests.e2e.harness.sandbox import Sandbox

CLUSTERS_AT_ONCE = 2  # A cluster mostly waits, so two fit on two CPUs.


def chosen_runs(choice, split):
    """Return (version, part) for a value of K8S. The parts are those that conftest.py knows."""
    if not choice:
        newest = [(KUBERNETES_VERSIONS[-1], part) for part in (("even", "odd") if split else ("all",))]
        return [*newest, (KUBERNETES_VERSIONS[0], "every_version")]
    if choice == "all":
        return [(version, "all") for version in reversed(KUBERNETES_VERSIONS)]
    known = {name: full for full in KUBERNETES_VERSIONS for name in (full, full.rsplit(".", 1)[0])}
    try:
        return [(known[name], "all") for name in choice.split(",")]
    except KeyError as error:
        versions = ", ".join(KUBERNETES_VERSIONS)
        raise SystemExit(f"K8S names {error}. Use all, or any of {versions}.") from None


def run_pytest(version, part, arguments, output=sys.stdout):
    print(f"\nKubernetes {version}, {part} tests", file=output, flush=True)
    environment = programs.environment(version)
    with Sandbox() as sandbox, image.built_on_request(sandbox, environment):
        environment = environment | {
            "E2E_KUBERNETES": version,
            "E2E_PART": part,
            "E2E_SANDBOX": str(sandbox.folder),
        }
        command = sandbox.wrap(
            *python_calling(isolation.run_as_init, sys.executable, "-m", "pytest"),
            *("-o", "testpaths=tests/e2e", f"--basetemp={isolation.RUN_DIR}/tmp", *arguments),
            namespaces=isolation.NAMESPACES,
        )
        with subprocess.Popen(
            command, cwd=REPOSITORY, env=environment, stdout=output, stderr=output
        ) as tests:
            try:
                return tests.wait()
            except KeyboardInterrupt:
                return tests.wait()  # pytest got it too, and prints its summary.


def run_beside_others(run):
    """Print a run's output in one piece, when it has ended."""
    with tempfile.TemporaryFile("a+", errors="replace") as output:
        status = run_pytest(*run, (), output)
        output.seek(0)
        print(output.read(), flush=True)
    return status


def main():
    if os.geteuid() != 0:
        raise SystemExit("The end-to-end tests need root, to run a kubelet in private namespaces.")
    arguments = sys.argv[1:]
    runs = chosen_runs(os.environ.get("K8S"), split=not arguments)
    if arguments or len(runs) == 1:
        statuses = (run_pytest(*run, arguments) for run in runs)
    else:
        print(f"Running {len(runs)} clusters, {CLUSTERS_AT_ONCE} at a time.", flush=True)
        statuses = ThreadPoolExecutor(CLUSTERS_AT_ONCE).map(run_beside_others, runs)
    failed = {}
    for (version, _), status in zip(runs, statuses, strict=True):
        if status in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.USAGE_ERROR):
            return status
        if status != pytest.ExitCode.NO_TESTS_COLLECTED:
            failed[version] = failed.get(version) or bool(status)
    for version, has_failed in failed.items():
        print(f"Kubernetes {version}: {'FAILED' if has_failed else 'passed'}")
    return int(any(failed.values())) if failed else pytest.ExitCode.NO_TESTS_COLLECTED


if __name__ == "__main__":
    sys.exit(main())

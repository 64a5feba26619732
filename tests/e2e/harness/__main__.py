"""Runs pytest once per Kubernetes version, each time inside that cluster's namespaces."""

import os
import subprocess
import sys

import pytest

from tests.e2e.harness import image, isolation, programs
from tests.e2e.harness.processes import python_calling
from tests.e2e.harness.programs import KUBERNETES_VERSIONS, REPOSITORY
from tests.e2e.harness.sandbox import Sandbox


def chosen_runs(choice):
    """Return (version, whether only `every_version` tests run) for a value of K8S."""
    if not choice:
        return [(KUBERNETES_VERSIONS[-1], False), (KUBERNETES_VERSIONS[0], True)]
    if choice == "all":
        return [(version, False) for version in reversed(KUBERNETES_VERSIONS)]
    known = {name: full for full in KUBERNETES_VERSIONS for name in (full, full.rsplit(".", 1)[0])}
    try:
        return [(known[name], False) for name in choice.split(",")]
    except KeyError as error:
        versions = ", ".join(KUBERNETES_VERSIONS)
        raise SystemExit(f"K8S names {error}. Use all, or any of {versions}.") from None


def run_pytest(version, every_version_only, arguments):
    print(f"\nKubernetes {version}", flush=True)
    environment = programs.environment(version)
    with Sandbox() as sandbox, image.built_on_request(sandbox, environment):
        environment = environment | {
            "E2E_KUBERNETES": version,
            "E2E_EVERY_VERSION_ONLY": "1" if every_version_only else "",
            "E2E_SANDBOX": str(sandbox.folder),
        }
        command = sandbox.wrap(
            *python_calling(isolation.run_as_init, sys.executable, "-m", "pytest"),
            *("-o", "testpaths=tests/e2e", f"--basetemp={isolation.RUN_DIR}/tmp", *arguments),
            namespaces=isolation.NAMESPACES,
        )
        with subprocess.Popen(command, cwd=REPOSITORY, env=environment) as tests:
            try:
                return tests.wait()
            except KeyboardInterrupt:
                return tests.wait()  # pytest got it too, and prints its summary.


def main():
    if os.geteuid() != 0:
        raise SystemExit("The end-to-end tests need root, to run a kubelet in private namespaces.")
    results = {}
    for version, every_version_only in chosen_runs(os.environ.get("K8S")):
        status = run_pytest(version, every_version_only, sys.argv[1:])
        if status in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.USAGE_ERROR):
            return status
        if status != pytest.ExitCode.NO_TESTS_COLLECTED:
            results[version] = status
    for version, status in results.items():
        print(f"Kubernetes {version}: {'FAILED' if status else 'passed'}")
    return int(any(results.values())) if results else pytest.ExitCode.NO_TESTS_COLLECTED


if __name__ == "__main__":
    sys.exit(main())

"""Renders the plain manifests from the chart: `python -m tests.e2e.harness.render`."""

import re

from tests.e2e.harness import programs
from tests.e2e.harness.processes import run
from tests.e2e.harness.programs import CHART, MANIFESTS

NAMESPACE = "kube-system"
DRA = ("--kube-version=1.34.0", "--api-versions=resource.k8s.io/v1")
POLICIES = "--api-versions=admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy"

# File, what it is for, and its helm flags. It holds what those add to, or change in, the files
# above it whose flags it shares.
FILES = (
    ("numa-device-plugin.yaml", "The agent, for Kubernetes 1.29 and later.", ()),
    ("admission-policy.yaml", "Confines each agent to its own node. Needs 1.30.", (POLICIES,)),
    ("device-classes.yaml", "The DeviceClasses that claims name. Needs 1.34.", DRA),
    (
        "compatibility-classes.yaml",
        "Optional: the DeviceClasses of other DRA drivers. Needs 1.34.",
        (*DRA, "--set=deviceClasses.compatibility=true"),
    ),
    (
        "node-labels.yaml",
        "Optional: lets the agent label its Node. Apply it after numa-device-plugin.yaml.",
        ("--set=labelNode=true",),
    ),
    (
        "imex.yaml",
        "Optional: IMEX channels and node labels. Apply it after numa-device-plugin.yaml.",
        (*DRA, "--set=imex.enabled=true"),
    ),
)


def template(*flags):
    """Return what `helm template` prints for the chart, by default for the oldest Kubernetes."""
    target = (f"--namespace={NAMESPACE}", "--kube-version=1.29.0")
    return run(programs.helm(), "template", "numa-device-plugin", CHART, *target, *flags).stdout


def _documents(flags):
    text = re.sub(r"(?m)^# Source: .*\n", "", template(*flags))
    return [part.strip() for part in re.split(r"(?m)^---$", text) if part.strip()]


def plain_manifests():
    """Return the text that each plain manifest should have, by its path."""
    rendered = {}
    texts = {}
    for name, purpose, flags in FILES:
        known = [part for other in rendered if set(other) < set(flags) for part in rendered[other]]
        rendered[flags] = _documents(flags)
        header = f"# {purpose}\n# Rendered from chart/ by `python -m {__spec__.name}`. Do not edit."
        parts = [header, *(part for part in rendered[flags] if part not in known)]
        texts[MANIFESTS / name] = "\n---\n".join(parts) + "\n"
    return texts


if __name__ == "__main__":
    for path, text in plain_manifests().items():
        path.write_text(text)

"""Writing pods, waiting for them, and looking inside their containers."""

from tests.e2e.harness.processes import PATIENCE_SECONDS, run, wait_until
from tests.e2e.harness.runtime import BUSYBOX

# What runc gives every container.
USUAL_DEVICES = {"null", "zero", "full", "random", "urandom", "tty", "ptmx", "console"}


def container(name="main", limits=None, claims=(), command=None, **fields):
    """Return a busybox container that waits, or runs the shell line `command`.

    `claims` names entries of the pod's `resourceClaims`. Other keywords are container fields.
    """
    resources = {"limits": limits or {}}
    if claims:
        resources["claims"] = [{"name": claim} for claim in claims]
    shell = {"command": ["sh", "-c", command]} if command else {}
    return {"name": name, "image": BUSYBOX, "resources": resources, **shell, **fields}


def pod_manifest(name, limits=None, *, claims=(), templates=(), command=None, containers=(), init=(), **spec):
    """Return a pod that is never restarted and stops at once.

    `claims` and `templates` name ResourceClaims and ResourceClaimTemplates. Without `containers`,
    one container called `main` gets them all, with `limits` and `command`. `init` lists init
    containers. Other keywords are fields of the pod's spec.
    """
    sources = [{"name": claim, "resourceClaimName": claim} for claim in claims]
    sources += [{"name": template, "resourceClaimTemplateName": template} for template in templates]
    main = container("main", limits, [*claims, *templates], command)
    defaults = {
        "containers": list(containers) or [main],
        "initContainers": list(init),
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        **({"resourceClaims": sources} if sources else {}),
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": defaults | spec}


class Pod:
    """A handle on a pod, by name. `container` defaults to the first one everywhere."""

    def __init__(self, cluster, name, namespace="default"):
        self._cluster = cluster
        self.name = name
        self.namespace = namespace

    def __repr__(self):
        return f"pod {self.namespace}/{self.name}"

    def get(self):
        """Return the pod as the API server has it now, or None."""
        return self._cluster.get("Pod", self.name, self.namespace)

    @property
    def status(self):
        return (self.get() or {}).get("status", {})

    @property
    def phase(self):
        return self.status.get("phase")

    def container_ids(self):
        """Return the ID of each running container, by name. A restart changes it."""
        statuses = self.status.get("containerStatuses", [])
        return {each["name"]: each["containerID"] for each in statuses if "running" in each["state"]}

    def wait_for_phase(self, *phases, timeout=PATIENCE_SECONDS):
        """Wait for one of `phases` and return the status. Fail at once if the pod ends otherwise."""

        def reached():
            status = self.status
            if status.get("phase") in phases:
                return status
            assert status.get("phase") not in ("Failed", "Succeeded"), f"{self} ended: {status}"
            return None

        return wait_until(reached, f"{self} to be {' or '.join(phases)}", timeout)

    def wait_running(self, timeout=PATIENCE_SECONDS):
        self.wait_for_phase("Running", timeout=timeout)
        return self

    def wait_succeeded(self):
        self.wait_for_phase("Succeeded")
        return self

    def wait_failed(self):
        """Wait until the pod has failed, and return its status, with `reason` and `message`."""
        return self.wait_for_phase("Failed")

    def wait_for_event(self, reason, containing=""):
        """Wait for such an event on the pod, and return its message."""
        return self._cluster.wait_for_event(reason, containing, about=self.name)

    def _kubectl(self, verb, container, *arguments, check=True):
        target = [self.name, f"--namespace={self.namespace}", f"--container={container or ''}"]
        return run("kubectl", verb, *target, *arguments, check=check).stdout

    def exec(self, *command, container=None, check=True):
        """Run a command inside, and return its standard output."""
        return self._kubectl("exec", container, "--", *command, check=check)

    def logs(self, container=None):
        return self._kubectl("logs", container)

    def env(self, container=None):
        """Return the variables that the container's first process was started with."""
        entries = self.exec("cat", "/proc/1/environ", container=container).split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry)

    def device_nodes(self, container=None):
        """Return the set of device nodes that it has beyond those of every container."""
        found = self.exec("find", "/dev", "-xdev", "-type", "c", container=container).split()
        return set(found) - {f"/dev/{name}" for name in USUAL_DEVICES}

    def cpus(self, container=None):
        """Return the set of CPUs on which the container's first process may run."""
        line = self.exec("grep", "Cpus_allowed:", "/proc/1/status", container=container)
        mask = int(line.split()[1].replace(",", ""), 16)
        return {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}

    def delete(self, force=False):
        """Delete it and wait until the kubelet has stopped it. `force` waits for nothing."""
        self._cluster.delete("Pod", self.name, self.namespace, grace=0 if force else 1)
        if not force:
            wait_until(lambda: self.get() is None, f"{self} to go")

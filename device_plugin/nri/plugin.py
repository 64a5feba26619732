"""Translates the runtime's calls to hooks, and their results to replies."""

import contextlib
import functools
from collections.abc import Callable

from device_plugin.model.cpus import format_list, parse_list
from device_plugin.model.holds import Pod
from device_plugin.model.marks import marked
from device_plugin.nri.cpusets import Changes, Cpuset
from device_plugin.nri.hooks import Hooks
from device_plugin.nri.ttrpc import Methods
from device_plugin.nri.workloads import Container, Sandbox, is_guaranteed, whole_cpus
from device_plugin.wire.nri.v1alpha1 import api_pb2 as api

# The events whose reply is empty. Older runtimes send them all as StateChange.
NOTIFICATIONS = {
    "RunPodSandbox": api.RUN_POD_SANDBOX,
    "StopPodSandbox": api.STOP_POD_SANDBOX,
    "RemovePodSandbox": api.REMOVE_POD_SANDBOX,
    "PostStartContainer": api.POST_START_CONTAINER,
    "RemoveContainer": api.REMOVE_CONTAINER,
}
EVENTS = (*NOTIFICATIONS.values(), api.CREATE_CONTAINER, api.UPDATE_CONTAINER, api.STOP_CONTAINER)


class Plugin:
    """The methods of one connection."""

    def __init__(self, hooks: Hooks, on_synchronized: Callable[[], None]) -> None:
        self._hooks = hooks
        self._on_synchronized = on_synchronized
        self._listed = api.SynchronizeRequest()
        self.methods: Methods = {
            "Configure": lambda _: _subscription(*EVENTS),
            "Synchronize": self._synchronize,
            "Shutdown": lambda _: b"",
            "CreateContainer": self._create,
            "UpdateContainer": self._update,
            "StopContainer": self._stop,
            "StateChange": self._state_change,
            **{name: functools.partial(self._notified, event) for name, event in NOTIFICATIONS.items()},
        }

    def _synchronize(self, payload: bytes) -> bytes:
        self._listed.more = False  # A merge would keep the last part's value.
        self._listed.MergeFromString(payload)
        if self._listed.more:
            return api.SynchronizeResponse(more=True).SerializeToString()
        listed, self._listed = self._listed, api.SynchronizeRequest()
        sandboxes = {pod.id: _sandbox(pod) for pod in listed.pods}
        containers = [
            _container(each, sandboxes.get(each.pod_sandbox_id) or _sandbox(api.PodSandbox()))
            for each in listed.containers
            if each.state != api.CONTAINER_STOPPED
        ]
        # Stopped sandboxes are listed too, and have no process.
        alive = {pod.id for pod in listed.pods if pod.pid} | {each.sandbox.id for each in containers}
        changes = self._hooks.synchronize([s for s in sandboxes.values() if s.id in alive], containers)
        self._on_synchronized()
        return api.SynchronizeResponse(update=_updates(changes)).SerializeToString()

    def _create(self, payload: bytes) -> bytes:
        request = api.HookRequest.FromString(payload)
        container = _container(request.container, _sandbox(request.pod))
        env = [entry.partition("=")[::2] for entry in _env(request.container)]
        cpuset, variables, changes = self._hooks.create(container, env)
        reply = api.CreateContainerResponse(update=_updates(changes))
        if cpuset:
            reply.adjust.linux.resources.CopyFrom(_linux_update(cpuset).resources)
        for name, value in variables.items():
            reply.adjust.env.add(key=name, value=value)
        return reply.SerializeToString()

    def _update(self, payload: bytes) -> bytes:
        request = api.HookRequest.FromString(payload)
        cpu, asked = request.container.linux.resources.cpu, request.linux_resources.cpu
        if asked.shares.value or asked.quota.value:
            cpu.shares.value, cpu.quota.value = asked.shares.value, asked.quota.value
        cpu.period.value = asked.period.value or cpu.period.value
        cpu.cpus = asked.cpus or cpu.cpus
        changes = self._hooks.resize(_container(request.container, _sandbox(request.pod)))
        return api.UpdatesResponse(update=_updates(changes)).SerializeToString()

    def _stop(self, payload: bytes) -> bytes:
        changes = self._hooks.stop(api.HookRequest.FromString(payload).container.id)
        return api.UpdatesResponse(update=_updates(changes)).SerializeToString()

    def _notified(self, event: int, payload: bytes) -> bytes:
        request = api.HookRequest.FromString(payload)
        return self._happened(event, request.pod, request.container)

    def _state_change(self, payload: bytes) -> bytes:
        request = api.StateChangeEvent.FromString(payload)
        return self._happened(request.event, request.pod, request.container)

    def _happened(self, event: int, pod: api.PodSandbox, container: api.Container) -> bytes:
        if event == api.RUN_POD_SANDBOX:
            self._hooks.run_sandbox(_sandbox(pod))
        elif event in (api.STOP_POD_SANDBOX, api.REMOVE_POD_SANDBOX):
            self._hooks.stop_sandbox(pod.id)
        elif event == api.POST_START_CONTAINER and container.state != api.CONTAINER_STOPPED:
            self._hooks.started(_container(container, _sandbox(pod)))
        elif event == api.REMOVE_CONTAINER:
            self._hooks.remove(container.id)
        return b""


def courier(hooks: Hooks, on_delivered: Callable[[], None]) -> Methods:
    """The methods of a second, brief connection, whose reply to Synchronize carries what is pending."""

    def synchronize(payload: bytes) -> bytes:
        if api.SynchronizeRequest.FromString(payload).more:
            return api.SynchronizeResponse(more=True).SerializeToString()
        on_delivered()
        return api.SynchronizeResponse(update=_updates(hooks.updates())).SerializeToString()

    return {
        "Configure": lambda _: _subscription(api.POST_UPDATE_CONTAINER),  # A rare one, as none means all.
        "Synchronize": synchronize,
        "StateChange": lambda _: b"",
    }


def _subscription(*events: int) -> bytes:
    return api.ConfigureResponse(events=sum(1 << (event - 1) for event in events)).SerializeToString()


def _sandbox(pod: api.PodSandbox) -> Sandbox:
    return Sandbox(
        id=pod.id,
        pod=Pod(uid=pod.uid, namespace=pod.namespace, name=pod.name),
        guaranteed=is_guaranteed(pod.linux.cgroup_parent),
        shares=pod.linux.pod_resources.cpu.shares.value,
        netns=next((each.path for each in pod.linux.namespaces if each.type == "network"), None),
    )


def _env(container: api.Container) -> list[str]:
    return [entry.decode(errors="replace") for entry in container.env]


def _container(container: api.Container, sandbox: Sandbox) -> Container:
    cpu = container.linux.resources.cpu
    count = whole_cpus(cpu.shares.value, cpu.quota.value, cpu.period.value)
    return Container(
        id=container.id,
        sandbox=sandbox,
        name=container.name,
        marks=tuple(marked(_env(container))),
        shares=cpu.shares.value,
        whole_cpus=count if sandbox.guaranteed else 0,
        cpus=_normal(cpu.cpus),
        mems=cpu.mems,
        started=container.state in (api.CONTAINER_RUNNING, api.CONTAINER_PAUSED),
    )


@functools.lru_cache(maxsize=64)  # Most containers have the same one.
def _normal(cpus: str) -> str | None:
    with contextlib.suppress(ValueError):
        return format_list(parse_list(cpus))
    return None


@functools.lru_cache(maxsize=64)
def _linux_update(cpuset: Cpuset) -> api.LinuxContainerUpdate:
    cpu = api.LinuxCPU(cpus=cpuset.cpus, mems=cpuset.mems)
    return api.LinuxContainerUpdate(resources=api.LinuxResources(cpu=cpu))


def _updates(changes: Changes) -> list[api.ContainerUpdate]:
    # A container may exit at any time, which must not fail the one that is being created.
    return [
        api.ContainerUpdate(container_id=container.id, linux=_linux_update(cpuset), ignore_failure=True)
        for container, cpuset in changes
    ]

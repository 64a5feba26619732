"""What the checks look at, and what they find."""

from typing import Literal

import msgspec

from device_plugin.config.schema import Config
from device_plugin.host.kubelet import Settings
from device_plugin.host.runtime import Runtime
from device_plugin.model.inventory import Inventory
from device_plugin.model.nvidia import NvidiaReport
from device_plugin.model.report import Report

Level = Literal["ok", "skipped", "note", "warning", "error"]


class Finding(msgspec.Struct, frozen=True):
    check: str
    level: Level
    message: str
    fix: str | None = None


class ClusterFacts(msgspec.Struct, frozen=True, kw_only=True):
    minor: int  # Of Kubernetes 1.x.
    serves_dra: bool = False
    consumable_capacity: bool | None = None  # None: the API server would not say.
    runtime_version: str | None = None  # As the Node has it: containerd://1.7.24.


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    config: Config = Config()
    inventory: Inventory = Inventory()
    nvidia: NvidiaReport | None = NvidiaReport()  # None: the host is made up, and needs no driver stack.
    kubelet: Settings = Settings()
    cpu_manager: str | None = None
    runtime: Runtime = Runtime()
    nri_socket_exists: bool = False
    imex_daemon_runs: bool = False
    rivals: dict[str, str] = {}  # By family.
    agent: Report | str = "no agent was asked"  # Its report, or why there is none.
    cluster: ClusterFacts | str = "no API server was given"  # Likewise.
    cluster_failed: bool = False  # One was given, and did not answer.

    @property
    def uses_dra(self) -> bool:
        served = isinstance(self.cluster, ClusterFacts) and self.cluster.serves_dra
        return self.config.api == "dra" or (self.config.api == "auto" and served)

    @property
    def has_nvidia_driver(self) -> bool:
        gpus = (device for device in self.inventory.devices if device.family == "nvidia")
        wanted = self.nvidia is not None and "nvidia" not in self.config.ignore_families
        return wanted and any("minor" in gpu.attributes for gpu in gpus)

    @property
    def notices(self) -> tuple[str, ...]:
        return self.agent.notices if isinstance(self.agent, Report) else self.inventory.notices

"""`doctor`: what is misconfigured on this node, and how to fix it."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import msgspec

from device_plugin.cli import hostview, options
from device_plugin.cli.render import text
from device_plugin.config.schema import Config
from device_plugin.host import kubelet, processes, runtime
from device_plugin.host.archive import saved_nvidia
from device_plugin.host.nvidia.driver import read_once
from device_plugin.host.scan import read_host
from device_plugin.model.errors import UserError
from device_plugin.model.inventory import Inventory
from device_plugin.model.paths import Paths
from device_plugin.model.report import Report
from device_plugin.node.config_file import ConfigFile
from device_plugin.node.inventory import inventory
from device_plugin.placement.reasons import count
from device_plugin.status.client import ask
from device_plugin.status.doctor import examine
from device_plugin.status.doctor.evidence import Evidence, Finding

ERRORS, ONLY_WARNINGS = 1, 3  # Exit statuses. Click uses 2 for a wrong flag.


@click.command("doctor")
@options.text_or_json
@options.config
@options.host_root
@options.kubelet_dir
@options.device_plugin_dir
@options.cdi_dir
@options.nri_socket
@options.node_name
@options.kubeconfig
def command(
    output: str, config_file: Path | None, node_name: str | None, kubeconfig: Path | None, **where: Path
) -> None:
    """Check the node's set-up, and say how to fix it.

    The exit status is 0 if nothing needs fixing, 1 for an error, and 3 for warnings alone.
    """
    config, host_root = ConfigFile(config_file).current, where.pop("host_root")
    with hostview.opened(host_root) as root:
        evidence = _on_the_node(Paths(host_root=root, **where), config, captured=host_root.is_file())
    if kubeconfig or kubelet.is_in_pod():
        from device_plugin.cluster.client import connect
        from device_plugin.status.doctor.api_server import ask_cluster

        cluster = ask_cluster(connect(kubeconfig), node_name or kubelet.default_node_name())
        evidence = msgspec.structs.replace(evidence, cluster=cluster, cluster_failed=isinstance(cluster, str))
    findings = examine(evidence)
    levels = Counter(finding.level for finding in findings)
    if output == "json":
        text.print_json({"errors": levels["error"], "warnings": levels["warning"], "findings": findings})
    else:
        summary = f"{count(levels['error'], 'error')}, {count(levels['warning'], 'warning')}."
        text.print_lines([*_lines(findings), "", summary])
    raise SystemExit(ERRORS if levels["error"] else ONLY_WARNINGS if levels["warning"] else 0)


def _on_the_node(paths: Paths, config: Config, *, captured: bool) -> Evidence:
    root = paths.host_root
    if captured:  # This machine's kubelet and agent say nothing about another host.
        saved = saved_nvidia(root)
        found = inventory(read_host(root, config, nvidia=saved), config)
        return Evidence(config=config, inventory=found, nvidia=saved, agent="a capture has no agent to ask")
    agent: Report | str
    try:
        agent = ask(paths)
    except UserError as error:
        agent = str(error)
    simulated = paths.simulated_root.absolute()
    if isinstance(agent, Report) and agent.host_root == str(simulated):
        nvidia, host = None, read_host(simulated, config)
    else:
        nvidia = read_once(root, config, paths.cdi_dir)
        host = read_host(root, config, nvidia=nvidia)
    found = inventory(host, config)
    return Evidence(
        config=config,
        inventory=found,
        nvidia=nvidia,
        kubelet=kubelet.read_settings(paths),
        cpu_manager=kubelet.cpu_manager_policy(paths),
        runtime=runtime.read_runtime(root),
        nri_socket_exists=os.path.exists(paths.nri_socket),
        imex_daemon_runs=config.nvidia.imex and processes.flags_of(root, "nvidia-imex") is not None,
        rivals=agent.standby if isinstance(agent, Report) else _rivals(paths, found, config),
        agent=agent,
    )


def _rivals(paths: Paths, found: Inventory, config: Config) -> dict[str, str]:
    from device_plugin.kubelet.rivals import Rivals

    rivals = Rivals(paths).look(found, {}, 0)
    return {rival.family: rival.name for rival in rivals if rival.family not in config.ignore_families}


def _lines(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        level = finding.level.upper() if finding.level in ("warning", "error") else finding.level
        start = f"{level:<9}{finding.check:<18}"
        yield from text.wrapped(finding.message, start)
        yield from text.wrapped(finding.fix or "", " " * len(start) + "Fix: ")

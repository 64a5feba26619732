"""The `demo` command."""

import contextlib
import tempfile
from pathlib import Path

import click

RESOURCE = "habana.ai/gaudi"


@click.command("demo")
def command() -> None:
    """Run the real agent on a made-up host of eight Gaudi cards, and ask it for four."""
    from device_plugin.agent import Options
    from device_plugin.simulate import hosts, sandbox
    from device_plugin.simulate.kubelet import Kubelet

    with contextlib.ExitStack() as running:
        # Not in TMPDIR, which may be too deep for a socket's path.
        paths = sandbox.paths_in(Path(running.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))))
        hosts.write_host("reference", paths.host_root)
        kubelet = Kubelet(paths)
        for part in (kubelet, sandbox.AgentThread(Options(paths=paths))):
            part.start()
            running.callback(part.stop)
        kubelet.wait(lambda: kubelet.healthy(RESOURCE))
        cards = kubelet.lists[RESOURCE]
        got = kubelet.admit("demo", {RESOURCE: 4})[RESOURCE]

    click.echo(
        f"The agent lists {len(cards)} cards to a kubelet stand-in, and a pod asks for {RESOURCE}: 4.\n"
    )
    for id, card in sorted(cards.items()):
        click.echo(f"  {id}  NUMA node {card.topology.nodes[0].ID}{'  chosen' if id in got.ids else ''}")
    click.echo("\nThe container gets:\n")
    for name, value in sorted(got.answer.envs.items()):
        click.echo(f"  {name}={value}")
    click.echo()
    for device in got.answer.devices:
        click.echo(f"  {device.container_path}")

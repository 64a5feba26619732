"""The command line. Each command is a module, imported only when it runs."""

import errno
import importlib
import sys
from typing import Any

import click

from device_plugin import __version__
from device_plugin.model.errors import UserError

COMMANDS = {
    "serve": "Run the node agent.",
    "demo": "Show an allocation on a made-up host; needs no cluster.",
    "topology": "Show the host's NUMA nodes, accelerators and NICs.",
    "plan": "Show what a container would get, and why.",
    "status": "Show each device's health and holder.",
    "doctor": "Check the node's set-up, and say how to fix it.",
    "capture": "Save the host's facts as one archive for a bug report.",
    "controller": "Publish IMEX channel pools for the whole cluster.",
}


class _LazyGroup(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        """click deals with a closed pipe, but not with a full disk."""
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            sys.stdout = None  # Or Python would try the rest of the buffer again as it exits.
            target = error.filename or "the output"
            sys.exit(f"Error: cannot write {target}: {error.strerror}. Free some space, or use another disk.")

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="numa-device-plugin")
def main() -> None:
    """Give Kubernetes pods the best-connected accelerators, NICs and CPUs."""

"""`capture`: the host's facts as one archive for a bug report."""

import sys
from pathlib import Path

import click

from device_plugin.cli import hostview, options
from device_plugin.model.errors import UserError
from device_plugin.node.config_file import ConfigFile
from device_plugin.status.capture import capture


@click.command("capture")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    default="numa-capture.tar.gz",
    show_default=True,
    help="Where to write it; - is standard output.",
)
@options.host_root
@options.config
@options.cdi_dir
def command(output: Path, host_root: Path, config_file: Path | None, cdi_dir: Path) -> None:
    """Save the host's facts as one archive for a bug report.

    It holds the files that discovery reads, with serial numbers, UUIDs and addresses replaced.
    `topology` and `plan` take it as their --host-root.
    """
    to_pipe = str(output) == "-"
    if to_pipe and sys.stdout is None:
        raise UserError("standard output is closed. Redirect it to a file, or name one with -o.")
    if to_pipe and sys.stdout.isatty():
        raise UserError("an archive would garble the terminal. Redirect it, with no -t for `kubectl exec`.")
    config = ConfigFile(config_file).current
    with hostview.opened(host_root) as root:
        nvidia = hostview.nvidia_report(host_root, root, config, cdi_dir)
        data = capture(root, config, nvidia)
    if to_pipe:
        click.echo(data, nl=False)
        return
    try:
        output.write_bytes(data)
    except OSError as error:
        raise UserError(
            f"cannot write {output}: {error.strerror}. Name another file with -o, or redirect -o -."
        ) from error
    click.echo(f"Wrote {output}. Check it with: numa-device-plugin topology --host-root {output}", err=True)

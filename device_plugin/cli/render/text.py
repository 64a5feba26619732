"""Plain ASCII output, which survives any locale, terminal and bug tracker."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence

import click
import msgspec

NO_DEVICES = "This host has no accelerator and no RDMA NIC."

Row = Sequence[str]


def width() -> int:
    return max(80, min(shutil.get_terminal_size((100, 24)).columns, 120))


def plain(text: str) -> str:
    """Spell out control characters, so that a name from the host cannot drive the terminal."""
    return text.encode("unicode_escape").decode("ascii")


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(plain(line).rstrip() for line in lines))


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def table(rows: Sequence[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]


def wrapped(text: str, first: str = "", rest: str | None = None) -> Iterator[str]:
    rest = " " * len(first) if rest is None else rest
    yield from textwrap.wrap(
        text, width(), initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def notices(texts: Sequence[str]) -> Iterator[str]:
    if texts:
        yield from ("", "Notices:")
    for text in texts:
        yield from wrapped(text, "  - ")


def shortened(text: str, most: int) -> str:
    """Keep both ends, since names such as a pod's often differ only at the end."""
    if len(text) <= most:
        return text
    tail = (most - 2) // 2
    return f"{text[: most - 2 - tail]}..{text[len(text) - tail :]}"

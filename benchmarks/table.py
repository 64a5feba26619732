"""Figures and their targets, as Markdown tables."""

from typing import NamedTuple

_PER_BASE_UNIT = {"ms": 1e3, "MiB": 2**-20, "%": 100}  # Values come in seconds, bytes and fractions.


class Row(NamedTuple):
    figure: str
    measured: str
    floor: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None  # None: it has no target.


class Table(NamedTuple):
    title: str
    rows: list[Row]
    floor: str = "Floor"  # The heading of what it is compared with.

    def __str__(self):
        verdicts = {True: "met", False: "**missed**", None: ""}
        head = ("Figure", "Measured", self.floor, "Ratio", "Target", "Result")
        body = [(*row[:-1], verdicts[row.met]) for row in self.rows]
        used = [column for column in range(len(head)) if any(line[column] for line in body)]
        lines = [head, ["---"] * len(head), *body]
        return f"### {self.title}\n\n" + "\n".join(
            "| " + " | ".join(line[column] for column in used) + " |" for line in lines
        )


def show(value, unit):
    value *= _PER_BASE_UNIT.get(unit, 1)
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number}{unit}" if unit in ("", "%", "x") else f"{number} {unit}"


def against(figure, value, floor, unit, *, at_most=None):
    """A row whose target is a multiple of the floor."""
    ratio = value / floor
    target, met = ("", None) if at_most is None else (f"at most {at_most:g}x", ratio <= at_most)
    return Row(figure, show(value, unit), show(floor, unit), f"{ratio:.2f}x", target, met)


def alone(figure, value, unit, *, at_most=None, floor=None):
    """A row whose target is in its own unit."""
    target, met = ("", None) if at_most is None else (f"at most {show(at_most, unit)}", value <= at_most)
    return Row(figure, show(value, unit), "" if floor is None else show(floor, unit), "", target, met)


def growth(figure, large, usual, unit):
    """A row for a job of ten times the size."""
    return against(figure, large, usual, unit, at_most=10)

"""The host as a picture. It brings its own background, so it reads the same on light and dark pages."""

import html
import itertools
import textwrap
from collections.abc import Sequence

from device_plugin.cli.render import text
from device_plugin.cli.render.layout import ShownDevice, ShownNode, Topology, grouped
from device_plugin.model.report import DeviceReport, Report

INK, MUTED, WIRE, PAPER = "#1c2433", "#5b6779", "#a3aebf", "#ffffff"
SOCKET, BORDER, CPU, SWITCH, FAULT = "#f1f4f9", "#d5dce7", "#27344d", "#e2e8f2", "#c62828"
# For each pod in turn: its line and its fill.
HOLDERS = (
    *(("#1f62d0", "#e3edff"), ("#0b7d5c", "#dcf5ea"), ("#a85a00", "#fff0d6")),
    *(("#7b3fc9", "#f0e6ff"), ("#b42b78", "#ffe5f2"), ("#08758c", "#dcf3f9")),
)
PAD, GAP, TILE_WIDTH, CARD_HEIGHT, NIC_HEIGHT = 16, 12, 156, 60, 44
MOST_COLUMNS, LEAST_COLUMNS = 9, 4
LEAST_STACK = 2  # Devices without a switch are stacked at least this high.

Column = tuple[str | None, Sequence[ShownDevice]]  # Below one switch, or with None below none.


def svg(host: Topology, live: Report | None) -> str:
    return _Picture(host, live).draw()


class _Picture:
    """Each part is drawn from its top edge, and returns its bottom edge."""

    def __init__(self, host: Topology, live: Report | None) -> None:
        self._host = host
        self._live = {device.key: device for device in live.devices} if live else {}
        pods = dict.fromkeys(pod for device in self._live.values() for pod in _pods(device))
        self._colours = dict(zip(pods, itertools.cycle(HOLDERS)))
        groups = [own for nodes in host.by_socket().values() for _, own in nodes]
        widest = max(len(_columns(devices)) for devices in (*groups, host.homeless()))
        self._per_row = max(LEAST_COLUMNS, min(widest, MOST_COLUMNS))
        self._width = self._per_row * (TILE_WIDTH + GAP) + 4 * PAD + GAP
        self._shapes: list[str] = []

    def draw(self) -> str:
        title = self._host.summary()
        y = 22
        for line in textwrap.wrap(title, self._width // 11, break_on_hyphens=False):
            self._text(PAD, y + 8, line, self._width, 16, INK, bold=True)
            y += 22
        for socket, nodes in self._host.by_socket().items():
            y = self._panel(y, "" if socket is None else f"Socket {socket}", nodes) + GAP
        if homeless := self._host.homeless():
            y = self._panel(y, "", [(None, homeless)]) + GAP
        height = self._legend(y) + 4
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{self._width}" height="{height}" '
                f'viewBox="0 0 {self._width} {height}" role="img" '
                'font-family="system-ui, Segoe UI, Helvetica, Arial, sans-serif">',
                f"<title>{_escaped(title)}</title>",
                _box(0.5, 0.5, self._width - 1, height - 1, PAPER, BORDER, radius=12),
                *self._shapes,
                "</svg>",
            ]
        )

    def _panel(
        self, top: int, title: str, nodes: Sequence[tuple[ShownNode | None, list[ShownDevice]]]
    ) -> int:
        behind, y = len(self._shapes), top + GAP
        for node, devices in nodes:
            y = self._numa_node(y, title, node, devices) + GAP
        self._shapes.insert(behind, _box(PAD, top, self._width - 2 * PAD, y - top, SOCKET, BORDER, radius=10))
        return y

    def _numa_node(self, top: int, socket: str, node: ShownNode | None, devices: list[ShownDevice]) -> int:
        left, width = PAD + GAP, self._width - 2 * (PAD + GAP)
        name = " / ".join(filter(None, [socket, f"NUMA node {node.id}" if node else "No NUMA node"]))
        cpus = "" if node is None else f"CPUs {node.cpus}" if node.cpus else "no CPUs"
        self._shapes.append(_box(left, top, width, 30, CPU if node and node.cpus else MUTED))
        self._text(left + GAP, top + 20, name, width // 2, 13, PAPER, bold=True)
        self._text(left + width - GAP, top + 20, cpus, width // 2 - 2 * GAP, 12, SWITCH, anchor="end")
        y, columns = top + 30, _columns(devices)
        for first in range(0, len(columns), self._per_row):
            row, start = columns[first : first + self._per_row], left + GAP + 4
            if first:  # A further row hangs from a bus of its own.
                y += GAP
                self._wire(f"M{left + 6} {top + 30}V{y}H{start + (len(row) - 1) * (TILE_WIDTH + GAP) + 8}")
            y = max(self._column(start + n * (TILE_WIDTH + GAP), y, *each) for n, each in enumerate(row))
        return y

    def _column(self, x: int, top: int, switch: str | None, devices: Sequence[ShownDevice]) -> int:
        behind, y, path = len(self._shapes), top + 34, f"M{x + 8} {top}"
        if switch:
            self._shapes.append(_box(x - 4, top + GAP, TILE_WIDTH + 4, 22, SWITCH, WIRE, radius=11))
            self._text(x + 6, top + 27, f"Switch {switch}", TILE_WIDTH - 8, 11, INK)
        for device in devices:
            height = NIC_HEIGHT if device.kind == "nic" else CARD_HEIGHT
            path += f"V{y + 8 + height // 2}h10h-10"
            self._tile(x + 18, y + 8, height, device)
            y += 8 + height
        self._wire(path, behind)
        return y

    def _tile(self, x: int, y: int, height: int, device: ShownDevice) -> None:
        live, width = self._live.get(device.key), TILE_WIDTH - 18
        pods = _pods(live) if live else []
        line, fill = self._colours[pods[0]] if pods else (MUTED, PAPER)
        note = pods[0].rpartition("/")[2] + (f" +{len(pods) - 1}" if pods[1:] else "") if pods else ""
        if live and live.state == "unhealthy":
            line, fill, note = FAULT, "#ffebea", "unhealthy"
        elif not (device.offered or pods):
            line, fill, note = WIRE, SOCKET, "not offered"
        ink, dashed = (MUTED, True) if line == WIRE else (INK, False)
        details = [device.key, device.model, (live.reason if live else None) or device.reason, *pods]
        self._shapes.append(f"<g><title>{_escaped(', '.join(filter(None, details)))}</title>")
        self._shapes.append(_box(x, y, width, height, fill, line, dashed=dashed))
        if device.kind == "nic":
            self._text(x + 8, y + 18, f"NIC {device.name}", width - 12, 12, ink, bold=True)
            self._text(x + 8, y + 35, device.key, width - 12, 11, MUTED)
        else:
            model = device.model.removeprefix("NVIDIA ").removeprefix("AMD Instinct ")
            self._text(x + 8, y + 18, model, width - 12, 12, ink, bold=True)
            self._text(x + 8, y + 35, device.key, width - 12, 11, MUTED)
            label = note or device.name
            self._text(x + 8, y + 51, label, width - 12, 11, MUTED if dashed else line, bold=bool(note))
        self._shapes.append("</g>")

    def _legend(self, top: int) -> int:
        items = [(pod, *colours) for pod, colours in self._colours.items()]
        items.append(("free" if self._live else "offered", MUTED, PAPER))
        if any(device.state == "unhealthy" for device in self._live.values()):
            items.append(("unhealthy", FAULT, "#ffebea"))
        items.append(("not offered", WIRE, SOCKET))
        x, y = PAD, top
        for name, line, fill in items:
            room = min(len(text.plain(name)), 40) * 7 + 8
            if x + room + 22 > self._width - PAD:
                x, y = PAD, y + 22
            self._shapes.append(_box(x, y, 16, 14, fill, line, radius=3, dashed=line == WIRE))
            self._text(x + 22, y + 11, name, room + 12, 12, INK)
            x += room + 30
        return y + 22

    def _wire(self, path: str, position: int | None = None) -> None:
        shape = f'<path d="{path}" fill="none" stroke="{WIRE}" stroke-width="2" stroke-linejoin="round"/>'
        self._shapes.insert(len(self._shapes) if position is None else position, shape)

    def _text(
        self, x: int, y: int, words: str, room: int, size: int, ink: str, bold: bool = False, anchor: str = ""
    ) -> None:
        # The reader's font is unknown, so this allows for a wide one.
        fitting = text.shortened(text.plain(words), int(room / size / (0.64 if bold else 0.58)))
        extras = (' font-weight="600"' if bold else "") + (f' text-anchor="{anchor}"' if anchor else "")
        self._shapes.append(
            f'<text x="{x}" y="{y}" font-size="{size}" fill="{ink}"{extras}>{html.escape(fitting)}</text>'
        )


def _columns(devices: Sequence[ShownDevice]) -> list[Column]:
    ordered = sorted(devices, key=lambda device: device.kind == "nic")
    groups = grouped(ordered, lambda device: "".join(device.pcie_switches[:1]))
    direct = groups.pop("", [])
    height = max([LEAST_STACK, *map(len, groups.values())])
    stacks: list[Column] = [(None, direct[n : n + height]) for n in range(0, len(direct), height)]
    return [*groups.items(), *stacks]


def _pods(device: DeviceReport) -> list[str]:
    return list(dict.fromkeys(str(holder.pod) for holder in device.holders if holder.pod))


def _box(
    x: float, y: float, w: int, h: int, fill: str, line: str = "none", radius: int = 6, dashed: bool = False
) -> str:
    dashes = ' stroke-dasharray="4 3"' if dashed else ""
    paint = f'fill="{fill}" stroke="{line}"{dashes}'
    return f'<rect x="{x}" y="{y}" width="{w}" height="{h}" rx="{radius}" {paint}/>'


def _escaped(words: str) -> str:
    return html.escape(text.plain(words))

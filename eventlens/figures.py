"""The reports' figures as SVG that stands alone: heat maps, bars and points, each with axes and a legend."""

import base64
import html
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PALETTE = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # told apart by the colour-blind
LETTER = 6.2  # the width of a character, in pixels
TOP = 46  # room for the title and the legend


def colour(value: float) -> str:
    """-1 is blue, 0 white and 1 red."""
    full = (178, 24, 43) if value > 0 else (33, 102, 172)
    return "#" + "".join(f"{round(255 + (channel - 255) * min(1, abs(value))):02x}" for channel in full)


class Figure:
    """A plot of `width` by `height` pixels whose top left corner is (0, 0), with margins around it."""

    def __init__(self, title: str, width: float, height: float, x_label: str, y_label: str) -> None:
        self.title, self.x_label, self.y_label = title, x_label, y_label
        self.width, self.height = width, height
        self.left, self.bottom, self.right = 40.0, 40.0, 16.0
        self.parts: list[str] = []

    def text(
        self, x: float, y: float, text: str, anchor: str = "middle", turn: int = 0, size: int = 11
    ) -> None:
        safe = html.escape(re.sub(r"[\x00-\x1f]", " ", text))  # XML has no control characters
        place = f'transform="translate({x:.1f} {y:.1f}) rotate({turn})"'
        self.parts.append(f'<text {place} text-anchor="{anchor}" font-size="{size}" dy=".35em">{safe}</text>')

    def box(self, x: float, y: float, width: float, height: float, fill: str) -> None:
        self.parts.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}"/>'
        )

    def x_ticks(self, ticks: Mapping[float, str], room: float) -> None:
        """Labels that are wider than the `room` between ticks are turned."""
        longest = LETTER * max(map(len, ticks.values()), default=0)
        turned = longest > room + 2
        self.bottom += longest * turned
        for x, label in ticks.items():
            self.text(
                x, self.height + (5 if turned else 10), label, "end" if turned else "middle", -90 * turned
            )

    def y_ticks(self, ticks: Mapping[float, str]) -> None:
        self.left = 30 + LETTER * max(map(len, ticks.values()), default=0)
        for y, label in ticks.items():
            self.text(-5, y, label, "end")

    def y_axis(self, low: float, high: float) -> Callable[[float], float]:
        """Draw a numeric axis with its grid, and give the map from values to pixels."""
        values, place = scale(low, high, self.height, 0)
        self.y_ticks({place(value): f"{value:g}" for value in values})
        for value in values:
            self.box(0, place(value), self.width, 0.6, "#ddd")
        return place

    def legend(self, names: Sequence[str]) -> None:
        x = 0.0
        for name, fill in zip(names, PALETTE, strict=False):
            self.box(x, -16, 9, 9, fill)
            self.text(x + 12, -11.5, name, "start")
            x += 22 + LETTER * len(name)
        self.right = max(self.right, x - self.width)

    def finish(self) -> "Figure":
        self.text(0, 12 - TOP, self.title, "start", size=13)
        self.text(self.width / 2, self.height + self.bottom - 10, self.x_label)
        self.text(10 - self.left, self.height / 2, self.y_label, turn=-90)
        self.right = max(self.right, 7.2 * len(self.title) - self.width)
        return self

    def svg(self) -> str:
        width, height = self.left + self.width + self.right, TOP + self.height + self.bottom
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="{-self.left:.0f} {-TOP} {width:.0f} {height:.0f}" font-family="sans-serif" role="img">'
            f'<rect x="{-self.left:.0f}" y="{-TOP}" width="100%" height="100%" fill="#fff"/>'
            f"{''.join(self.parts)}"
            f'<rect width="{self.width}" height="{self.height}" fill="none" stroke="#888"/></svg>'
        )

    __html__ = svg  # tells the page templates that this is markup

    @property
    def address(self) -> str:
        """The figure as a link that saves it."""
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg().encode(errors="replace")).decode()


def scale(low: float, high: float, start: float, end: float) -> tuple[list[float], Callable[[float], float]]:
    """Round ticks that cover low to high, and the map from values to the pixels start to end."""
    rough = (high - low or abs(high) or 1) / 6
    step = next(s for m in (1, 2, 5, 10) if (s := m * 10 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / step)
    ticks = [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
    return ticks, lambda value: start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0])


def heat_map(
    title: str,
    values: NDArray[Any],
    rows: Sequence[str],
    columns: Sequence[str],
    row_label: str,
    column_label: str,
    unit: str,
    top: float | None = None,
) -> Figure:
    """White is zero, and full colour is `top`, or else the largest magnitude."""
    top = top or float(np.abs(values).max()) or 1.0
    wide, tall = (max(11, min(26, 200 // len(labels))) for labels in (columns, rows))
    figure = Figure(title, wide * len(columns), tall * len(rows), column_label, row_label)
    cells = defaultdict(list)  # one path for each shade keeps the file small
    for (row, column), shade in np.ndenumerate(np.round(values / top * 48)):
        cells[shade / 48].append(f"M{column} {row}h1v1h-1z")
    paths = "".join(f'<path fill="{colour(shade)}" d="{"".join(d)}"/>' for shade, d in cells.items())
    figure.parts.append(f'<g transform="scale({wide} {tall})" shape-rendering="crispEdges">{paths}</g>')
    figure.x_ticks({wide * (i + 0.5): label[:24] for i, label in enumerate(columns)}, wide)
    figure.y_ticks({tall * (i + 0.5): label[:32] for i, label in enumerate(rows)})

    low, height = -1 if values.min() < 0 else 0, min(figure.height, 160)
    for index, shade in enumerate(np.linspace(1, low, 32)):
        figure.box(figure.width + 8, index * height / 32, 10, height / 32 + 0.5, colour(shade))
    for share in (0, 0.5, 1):
        figure.text(figure.width + 21, share * height, f"{top * (1 + share * (low - 1)):.2g}", "start")
    figure.text(figure.width + 70, height / 2, unit, turn=-90)
    figure.right = 80
    return figure.finish()


def bars(
    title: str, labels: Sequence[str], series: Mapping[str, Sequence[float]], x_label: str, y_label: str
) -> Figure:
    step = max(18, min(48, 760 // max(1, len(labels))))
    figure = Figure(title, step * max(1, len(labels)), 180, x_label, y_label)
    everything = [0, *(value for values in series.values() for value in values)]
    y, width = figure.y_axis(min(everything), max(everything)), 0.8 * step / len(series)
    for offset, values in enumerate(series.values()):
        for index, value in enumerate(values):
            left = step * (index + 0.1) + offset * width
            figure.box(left, min(y(value), y(0)), width, abs(y(0) - y(value)), PALETTE[offset])
    figure.x_ticks({step * (i + 0.5): label[:24] for i, label in enumerate(labels)}, step)
    figure.legend(list(series))
    return figure.finish()


def points(
    title: str, series: Mapping[str, NDArray[Any]], x_label: str, y_label: str, joined: bool = False
) -> Figure:
    """Each series is [N, 2]."""
    figure, everything = Figure(title, 340, 240, x_label, y_label), np.concatenate(list(series.values()))
    y = figure.y_axis(everything[:, 1].min(), everything[:, 1].max())
    ticks, x = scale(everything[:, 0].min(), everything[:, 0].max(), 0, figure.width)
    figure.x_ticks({x(tick): f"{tick:g}" for tick in ticks}, figure.width / len(ticks))
    for rows, fill in zip(series.values(), PALETTE, strict=False):
        at = [(f"{x(a):.1f}", f"{y(b):.1f}") for a, b in rows]
        figure.parts += [f'<circle cx="{a}" cy="{b}" r="3" fill="{fill}" opacity=".8"/>' for a, b in at]
        if joined:
            figure.parts.append(
                f'<polyline points="{" ".join(map(",".join, at))}" fill="none" stroke="{fill}"/>'
            )
    figure.legend(list(series))
    return figure.finish()

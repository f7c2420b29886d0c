"""The reports' figures as SVG that stands alone: heat maps, bars and points, each with axes and a legend."""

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
        self.text(0, 12 - TOP, title, "start")

    def text(self, x: float, y: float, text: str, anchor: str = "middle", turn: int = 0) -> None:
        safe = html.escape(re.sub(r"[\x00-\x1f]", " ", text))  # XML has no control characters
        place = f'transform="translate({x:.1f} {y:.1f}) rotate({turn})"'
        self.parts.append(f'<text {place} text-anchor="{anchor}" dy=".35em">{safe}</text>')

    def box(self, x: float, y: float, width: float, height: float, fill: str) -> None:
        size = f'width="{width:.1f}" height="{height:.1f}"'
        self.parts.append(f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{fill}"/>')

    def x_ticks(self, ticks: Mapping[float, str], room: float) -> None:
        """Labels that are wider than the `room` between ticks are turned."""
        longest = LETTER * max(map(len, ticks.values()), default=0)
        below, anchor, turn = (5, "end", -90) if longest > room + 2 else (10, "middle", 0)
        self.bottom += longest if turn else 0
        for x, label in ticks.items():
            self.text(x, self.height + below, label, anchor, turn)
        self.text(self.width / 2, self.height + self.bottom - 10, self.x_label)

    def y_ticks(self, ticks: Mapping[float, str]) -> None:
        self.left = 30 + LETTER * max(map(len, ticks.values()), default=0)
        for y, label in ticks.items():
            self.text(-5, y, label, "end")
        self.text(10 - self.left, self.height / 2, self.y_label, turn=-90)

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

    def svg(self) -> str:
        width = self.left + max(self.width + self.right, LETTER * len(self.title))
        height = TOP + self.height + self.bottom
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="{-self.left:.0f} {-TOP} {width:.0f} {height:.0f}" style="font:11px sans-serif">'
            f'<rect x="{-self.left:.0f}" y="{-TOP}" width="100%" height="100%" fill="#fff"/>'
            f"{''.join(self.parts)}"
            f'<rect width="{self.width}" height="{self.height}" fill="none" stroke="#888"/></svg>'
        )

    __html__ = _repr_svg_ = svg  # for the page templates, and for Jupyter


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
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    row_label: str = "layer",
    column_label: str = "head",
    unit: str = "",
    top: float | None = None,
    cuts: Sequence[int] = (),
) -> Figure:
    """White is zero, and full colour `top` or the largest magnitude. `cuts` are ruled in both directions."""
    numbers = [str(number + 1) for number in range(max(values.shape))]
    rows, columns = rows or numbers[: len(values)], columns or numbers[: len(values.T)]
    top = top or float(np.abs(values).max()) or 1.0
    wide, tall = (max(15, min(26, 200 // len(labels))) for labels in (columns, rows))
    figure = Figure(title, wide * len(columns), tall * len(rows), column_label, row_label)
    cells = defaultdict(list)  # one path for each shade keeps the file small
    for (row, column), shade in np.ndenumerate(np.round(values / top * 48)):
        cells[shade / 48].append(f"M{column} {row}h1v1h-1z")
    paths = "".join(f'<path fill="{colour(shade)}" d="{"".join(d)}"/>' for shade, d in cells.items())
    figure.parts.append(f'<g transform="scale({wide} {tall})" shape-rendering="crispEdges">{paths}</g>')
    for cut in cuts:
        figure.box(0, tall * cut - 0.6, figure.width, 1.2, PALETTE[1])
        figure.box(wide * cut - 0.6, 0, 1.2, figure.height, PALETTE[1])
    figure.x_ticks({wide * (i + 0.5): label[:24] for i, label in enumerate(columns)}, wide)
    figure.y_ticks({tall * (i + 0.5): label[:32] for i, label in enumerate(rows)})

    low, height = -1 if values.min() < 0 else 0, min(figure.height, 160)
    for index, shade in enumerate(np.linspace(1, low, 32)):
        figure.box(figure.width + 8, index * height / 32, 10, height / 32 + 0.5, colour(shade))
    for share in (0, 0.5, 1):
        figure.text(figure.width + 21, share * height, f"{top * (1 + share * (low - 1)):.2g}", "start")
    figure.text(figure.width + 70, height / 2, unit, turn=-90)
    figure.right = 80
    return figure


def bars(title: str, labels: Sequence[Any], series: Mapping[str, Any], x_label: str, y_label: str) -> Figure:
    """A bar is a value, or a value and the two ends of its interval."""
    step = max(18, min(48, 760 // max(1, len(labels))))
    figure = Figure(title, step * max(1, len(labels)), 180, x_label, y_label)
    everything = np.concatenate([[0], *map(np.ravel, series.values())])
    y, width = figure.y_axis(everything.min(), everything.max()), 0.8 * step / len(series)
    for offset, values in enumerate(series.values()):
        for index, (value, *ends) in enumerate(map(np.ravel, values)):
            left = step * (index + 0.1) + offset * width
            figure.box(left, min(y(value), y(0)), width, abs(y(0) - y(value)), PALETTE[offset])
            if ends:
                figure.box(left + width / 2 - 0.6, y(ends[1]), 1.2, y(ends[0]) - y(ends[1]), "#000")
    figure.x_ticks({step * (i + 0.5): str(label)[:24] for i, label in enumerate(labels)}, step)
    figure.legend(list(series))
    return figure


def points(title: str, series: Mapping[str, Any], x_label: str, y_label: str, joined: int = 0) -> Figure:
    """Each series is [N, 2]. The first `joined` of them are curves, which get room as they grow."""
    everything = np.concatenate(list(series.values()))
    figure = Figure(title, min(900, max(340, 14 * len(everything))) if joined else 340, 240, x_label, y_label)
    y = figure.y_axis(everything[:, 1].min(), everything[:, 1].max())
    ticks, x = scale(everything[:, 0].min(), everything[:, 0].max(), 0, figure.width)
    figure.x_ticks({x(tick): f"{tick:g}" for tick in ticks}, figure.width / len(ticks))
    for index, (rows, fill) in enumerate(zip(series.values(), PALETTE, strict=False)):
        at = [(f"{x(a):.1f}", f"{y(b):.1f}") for a, b in rows]
        figure.parts += [f'<circle cx="{a}" cy="{b}" r="3" fill="{fill}" opacity=".8"/>' for a, b in at]
        if index < joined:
            path = " ".join(map(",".join, at))
            figure.parts.append(f'<polyline points="{path}" fill="none" stroke="{fill}"/>')
    figure.legend(list(series))
    return figure


def tsne(vectors: NDArray[Any], perplexity: float = 15, steps: int = 400) -> NDArray[np.float64]:
    """Exact t-SNE (van der Maaten and Hinton, 2008): [N, D] -> [N, 2], with near points kept near."""
    n, x = len(vectors), vectors.astype(np.float64)
    distance = (x * x).sum(1) + (x * x).sum(1)[:, None] - 2 * x @ x.T + np.diag(np.full(n, np.inf))
    distance = np.minimum(distance - distance.min(1, keepdims=True), 1e30)
    low, high = np.full((n, 1), -30.0), np.full((n, 1), 30.0)
    for _ in range(40):  # bisect each point's precision until it has `perplexity` neighbours
        p = np.exp(-distance * np.exp((low + high) / 2))
        p /= p.sum(1, keepdims=True)
        wide = -(p * np.log(p + 1e-300)).sum(1, keepdims=True) > np.log(max(1, min(perplexity, (n - 1) / 3)))
        low, high = np.where(wide, (low + high) / 2, low), np.where(wide, high, (low + high) / 2)
    p = (p + p.T) / (2 * n)
    y, velocity = np.random.default_rng(0).normal(0, 1e-2, (n, 2)), np.zeros((n, 2))
    for step in range(steps):
        apart = y[:, None] - y
        near = (1 - np.eye(n)) / (1 + (apart**2).sum(-1))  # Student's t with one degree of freedom
        pull = (4 if step < steps // 4 else 1) * p - near / near.sum()
        velocity = 0.8 * velocity - n / 2 * ((pull * near)[..., None] * apart).sum(1)
        y += velocity
    return y

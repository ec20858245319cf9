"""SVG plots of scores in [0, 1]. Text is stored as text, so the viewer's own fonts render it."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# A larger scatter series is embedded as a bitmap, to bound the file's size.
MAX_VECTOR_POINT_COUNT = 1000
RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "axolotl",  # Makes the output deterministic.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def plot_score_distributions(series: Mapping[str, Sequence[float]], x_label: str) -> bytes:
    """Returns an SVG of the complementary empirical CDF of each entry of `series`, which maps a name to scores."""

    def plot_ecdf(axes: Axes, scores: Sequence[float]) -> Artist:
        return axes.ecdf(scores, complementary=True)

    plot_fns = {name: partial(plot_ecdf, scores=scores) for name, scores in series.items()}
    return _render_svg(plot_fns, x_label, "Fraction of objects with at least this score")


def plot_scatter(
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]], x_label: str, y_label: str, diagonal: bool = False
) -> bytes:
    """Returns an SVG scatter plot of `series`, which maps a name to `(x, y)`. `diagonal` adds the line y = x."""

    def plot_markers(axes: Axes, x: Sequence[float], y: Sequence[float]) -> Artist:
        return axes.plot(x, y, "o", markersize=4, alpha=0.6, rasterized=len(x) > MAX_VECTOR_POINT_COUNT)[0]

    plot_fns = {name: partial(plot_markers, x=x, y=y) for name, (x, y) in series.items()}
    return _render_svg(plot_fns, x_label, y_label, diagonal)


def plot_learning_curves(curves: Mapping[str, Sequence[tuple[int, float]]]) -> bytes:
    """Returns an SVG of `curves`, which maps the name of a run to its `(step, f_score)` pairs."""
    last_step = max(step for points in curves.values() for step, _ in points)

    def plot_line(axes: Axes, points: Sequence[tuple[int, float]]) -> Artist:
        axes.set_xlim(0, 1.04 * last_step)
        axes.locator_params("x", nbins=5, integer=True)
        steps, f_scores = zip(*points, strict=True)
        return axes.plot(steps, f_scores, "o-", markersize=4)[0]

    plot_fns = {name: partial(plot_line, points=points) for name, points in curves.items()}
    return _render_svg(plot_fns, "Training step", "F-score")


def _render_svg(
    plot_fns: Mapping[str, Callable[[Axes], Artist]], x_label: str, y_label: str, diagonal: bool = False
) -> bytes:
    """Returns an SVG of one axes on which each of `plot_fns` draws a series, with their keys as the legend."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((4.2, 3.8))
        axes = figure.subplots()
        axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.grid(alpha=0.25)
        if diagonal:
            axes.axline((0, 0), slope=1, color="gray", linewidth=0.8)
        handles = [plot_fn(axes) for plot_fn in plot_fns.values()]
        axes.legend(handles, list(plot_fns), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        figure.savefig(buffer, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()

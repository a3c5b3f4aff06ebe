"""Draw curves with matplotlib, as the inside of an SVG element. It is given numbers only, never a user's text."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from keelrl_train.report.runs import Curve

RUN_COLOURS = ("#2f7de1", "#e8710a", "#12a37f", "#cc5fa7", "#8a63d2", "#c9a400", "#d64545", "#7b8794")
SMOOTH_FROM = 20
"""A curve of this many points is drawn faintly, under its moving average."""
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "keelrl",
    "font.size": 10.5,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#80889833",
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}


def line_chart(curves: Sequence[tuple[int, Curve, bool]], steps: tuple[int, int], size: tuple[int, int]) -> str:
    """Draw each curve, given with the number of its run and whether it is held out."""
    with _drawing(size) as (axes, svg):
        for run, curve, is_held_out in curves:
            x, y, colour = list(curve), numpy.array(list(curve.values())), RUN_COLOURS[run % len(RUN_COLOURS)]
            if is_held_out:
                axes.plot(x, y, "o:" if len(x) <= 100 else ":", color=colour, markerfacecolor="none")
            elif len(x) < SMOOTH_FROM:
                axes.plot(x, y, "-" if len(x) > 1 else "o", color=colour, linewidth=2)
            else:
                axes.plot(x, y, color=colour, linewidth=1, alpha=0.3)
                # A tenth of the run, centred, so that the curve does not lag.
                reach, centres = len(x) // 20, range(0, len(x), 1 + len(x) // 300)
                means = [y[max(0, centre - reach) : centre + reach + 1].mean() for centre in centres]
                axes.plot(x[:: centres.step], means, color=colour, linewidth=2)
        axes.update_datalim([(step, 0) for step in steps], updatey=False)
    return _inside(svg)


def stacked_chart(
    phases: Mapping[str, Curve], colours: Sequence[str], steps: Sequence[int], size: tuple[int, int]
) -> str:
    """Stack the phases of each step, or their means over each few steps."""
    groups = numpy.array_split(steps, min(len(steps), 100))
    edges = [group[0] - 0.5 for group in groups] + [steps[-1] + 0.5]
    layers = [[numpy.mean([curve.get(step, 0.0) for step in group]) for group in groups] for curve in phases.values()]
    with _drawing(size) as (axes, svg):
        axes.stackplot(edges, [layer + layer[-1:] for layer in layers], colors=colours, step="post", linewidth=0)
    return _inside(svg)


@contextmanager
def _drawing(size: tuple[int, int]) -> Iterator[tuple[Axes, io.StringIO]]:
    (width, height), svg = size, io.StringIO()
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((width / 72, height / 72))
        axes = figure.add_axes((58 / width, 22 / height, 1 - 66 / width, 1 - 38 / height), xmargin=0.02)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3))
        yield axes, svg
        figure.savefig(
            svg, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )


def _inside(svg: io.StringIO) -> str:
    return svg.getvalue().partition("<svg")[2].partition(">")[2].rpartition("</svg>")[0]

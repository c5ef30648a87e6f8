"""Matplotlib plots as inline SVG. Their colors suit both light and dark backgrounds."""

import io
import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import numpy as np
from markupsafe import Markup

from ctrserve.common.errors import escape_invisible, truncate_text
from ctrserve.common.filesystem import create_temporary_directory

# On import, Matplotlib indexes the system's fonts and writes the index under the home directory,
# which may be read-only. The browser draws the text, so the bundled fonts are sufficient.
with create_temporary_directory() as _cache_directory:
    _overrides = {"MPLCONFIGDIR": str(_cache_directory), "MPL_IGNORE_SYSTEM_FONTS": "1"}
    _overrides["MPLBACKEND"] = "svg"  # a notebook's subprocess may inherit an unavailable backend
    _original_values = {name: os.environ[name] for name in _overrides if name in os.environ}
    os.environ.update(_overrides)
    logging.getLogger("matplotlib").setLevel(logging.WARNING)
    try:
        from matplotlib import style
        from matplotlib.axes import Axes
        from matplotlib.colors import LinearSegmentedColormap
        from matplotlib.figure import Figure
    finally:
        for _name in _overrides:
            del os.environ[_name]
        os.environ.update(_original_values)

_STYLE = {
    "svg.fonttype": "none",  # <text> elements instead of glyph outlines
    "text.parse_math": False,
    "font.size": 9,
    "axes.autolimit_mode": "round_numbers",
    "axes.xmargin": 0,
    "axes.ymargin": 0,
    "axes.linewidth": 0,
    "xtick.bottom": False,
    "ytick.left": False,
    "grid.color": "#88888850",
    "legend.frameon": False,
}
# Below 50 levels, a color bar is drawn as vectors instead of an embedded bitmap.
_COLORMAP = LinearSegmentedColormap.from_list("opacity", ["#2b7fd40d", "#2b7fd4ff"], N=48)
_MAX_MARKED_POINTS, _MAX_LABEL_LENGTH = 24, 20
ElementTree.register_namespace("", "http://www.w3.org/2000/svg")
ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")


@contextmanager
def _create_axes(width_inches: float, height_inches: float) -> Iterator[Axes]:
    """Yield axes of that size. The saved image grows to include their labels and legend."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield Figure((width_inches, height_inches)).add_axes((0, 0, 1, 1))


def _add_legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    # Explicit labels are kept even if they start with an underscore.
    labels = [escape_invisible(label) for label in labels]
    axes.legend(handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=min(len(labels), 3))


def _render_svg(axes: Axes, description: str, tooltips: Sequence[str] = ()) -> Markup:
    """Serialize the figure. `tooltips` belong to the paths of the artist with the gid "cells"."""
    buffer, metadata = io.BytesIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer, format="svg", bbox_inches="tight", transparent=True, metadata=metadata)
    root = ElementTree.fromstring(buffer.getvalue())
    root.attrib.update({"role": "img", "aria-label": escape_invisible(description)})
    for path, text in zip(root.findall(".//*[@id='cells']/{*}path"), tooltips, strict=True):
        ElementTree.SubElement(path, "title").text = escape_invisible(text)
    for group in root.findall(".//{*}g[@id]"):  # these ids would repeat in each plot of a page
        del group.attrib["id"]
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def plot_lines(
    series: Mapping[str, Sequence[tuple[float, float]]],
    x_label: str,
    y_label: str,
    *,
    log_x: bool = False,
    log_y: bool = False,
) -> Markup:
    """Plot one line per series. Omit points that are not finite, or not positive on a log axis."""
    min_x, min_y = (0 if is_log else -math.inf for is_log in (log_x, log_y))
    with _create_axes(4.5, 2.4) as axes:
        axes.set_xscale("log" if log_x else "linear")
        axes.set_yscale("log" if log_y else "linear")
        for points in series.values():
            valid = [(x, y) for x, y in points if min_x < x < math.inf and min_y < y < math.inf]
            marker = "o" if len(valid) <= _MAX_MARKED_POINTS else ""
            axes.plot(*np.reshape(valid, (-1, 2)).T, marker=marker, markersize=4, clip_on=False)
        axes.update_datalim([(0, 0)], updatex=not log_x, updatey=not log_y)
        for axis, label in (axes.xaxis, x_label), (axes.yaxis, y_label):
            axis.set_label_text(escape_invisible(label))
            axis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid()
        if len(series) > 1:
            _add_legend(axes, axes.lines, list(series))
        return _render_svg(axes, f"{y_label} against {x_label}")


def plot_stacked_bars(
    fractions: Mapping[str, Sequence[float]], segment_names: Sequence[str], description: str
) -> Markup:
    """Plot one horizontal bar per key of `fractions`, whose values sum to 1."""
    widths = np.array(list(fractions.values())).T
    with _create_axes(4.5, 0.35 * len(fractions)) as axes:
        for width, right_edge in zip(widths, widths.cumsum(axis=0), strict=True):
            axes.barh(range(len(fractions)), width, left=right_edge - width)
        axes.set_yticks(range(len(fractions)), map(escape_invisible, fractions))
        axes.set(xlim=(0, 1), ylim=(len(fractions) - 0.5, -0.5))
        axes.xaxis.set_major_formatter("{x:.0%}")
        _add_legend(axes, axes.containers, segment_names)
        return _render_svg(axes, description)


def plot_heatmap(
    names: Sequence[str], matrix: Sequence[Sequence[float]], description: str
) -> Markup:
    """Plot a square, non-negative `matrix` without its diagonal. Each cell has a tooltip."""
    labels = [truncate_text(name, _MAX_LABEL_LENGTH) for name in names]
    values = np.ma.masked_array(matrix, np.eye(len(names), dtype=bool))
    size_inches = float(np.clip(4.5, 0.15 * len(names), 0.45 * len(names)))
    with _create_axes(size_inches, size_inches) as axes:
        mesh = axes.pcolormesh(values, cmap=_COLORMAP, vmin=0, vmax=values.max() or 1, gid="cells")
        centers = np.arange(len(names)) + 0.5
        axes.set_xticks(
            centers, labels, rotation=90, ha="right", va="center", rotation_mode="anchor"
        )
        axes.set_yticks(centers, labels)
        axes.set(xlim=(0, len(names)), ylim=(len(names), 0))
        axes.figure.colorbar(mesh, axes.inset_axes((1.04, 0, 0.03, 1))).ax.tick_params(length=0)
        tooltips = [
            f"{truncate_text(names[i])} and {truncate_text(names[j])}: {value:.3f}"
            for (i, j), value in np.ndenumerate(matrix)
        ]
        return _render_svg(axes, description, tooltips)

import math
from xml.etree import ElementTree

import matplotlib
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ctrserve.reporting.charts import plot_heatmap, plot_lines, plot_stacked_bars
from ctrserve.reporting.html import Section, render_report
from ctrserve.reporting.text_table import Table
from tests.support.browser import ParsedHtml

COORDINATES = st.floats(1e-9, 1e9) | st.sampled_from([0.0, -3.0, math.nan, math.inf])


def find_texts(svg, tag):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(f".//{{*}}{tag}")]


def test_template_escapes_every_field():
    text = "<b title='x'>a & \"b\"</b></table>{{ 1 + 1 }}"
    section = Section(text, text, Table([text], [[text]]), [plot_lines({}, text, text)])
    page = ParsedHtml(render_report(text, text, {text: text}, [section], [text], [text]).decode())
    assert "b" not in page.tags
    assert page.texts.count(text) == 13
    assert ("aria-label", f"{text} against {text}") in page.attributes


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, name) for name in ["$a_1$", r"$\frac$", "_private", "広告主", "</svg><b>&amp;"]),
        ("a\x00\n\ud800", r"a\u0000\n\ud800"),
    ],
)
def test_plot_labels_are_literal_text(name, expected):
    plots = [
        plot_lines({name: [(1, 2)], "other": []}, name, "y"),
        plot_stacked_bars({name: [0.25, 0.75]}, [name, "other"], "bars"),
        plot_heatmap([name, "other"], [[0, 1], [1, 0]], "heatmap"),
    ]
    assert [find_texts(plot, "text").count(expected) for plot in plots] == [2, 2, 2]


def test_heatmap_tooltips_match_cell_opacity():
    svg = plot_heatmap(["a", "b"], [[0, 2], [0.5, 0]], "heatmap")
    cells = ElementTree.fromstring(svg).iterfind(".//{*}title/..")
    styles = {cell[0].text: cell.get("style") for cell in cells}
    assert "opacity" not in styles["a and b: 2.000"]
    assert "fill-opacity: 0.2" in styles["b and a: 0.500"]


def test_plots_ignore_user_matplotlib_settings():
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        assert "seconds" in find_texts(plot_lines({}, "seconds", "y"), "text")


@settings(max_examples=20, deadline=None)
@given(st.lists(st.tuples(COORDINATES, COORDINATES), max_size=5), st.booleans(), st.booleans())
@example([], True, True)
@example([(1, 1)], True, True)
@example([(0, 0), (5, -3)], False, True)
def test_line_plot_contains_every_valid_point(points, log_x, log_y):
    root = ElementTree.fromstring(plot_lines({"a": points}, "x", "y", log_x=log_x, log_y=log_y))
    _, _, width, height = map(float, root.get("viewBox").split())
    markers = [(float(use.get("x")), float(use.get("y"))) for use in root.iterfind(".//{*}use")]
    finite = [(x, y) for x, y in points if math.isfinite(x + y)]
    assert len(markers) == sum((x > 0 or not log_x) and (y > 0 or not log_y) for x, y in finite)
    assert all(0 < x < width and 0 < y < height for x, y in markers)

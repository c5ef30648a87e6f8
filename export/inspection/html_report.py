"""The report as one self-contained HTML page."""

from itertools import batched, groupby

from ctrserve.common.errors import truncate_text
from ctrserve.export.inspection import formatting
from ctrserve.export.inspection.report import Report
from ctrserve.reporting.charts import plot_heatmap, plot_lines, plot_stacked_bars
from ctrserve.reporting.diagnostics_schema import Pairs, Spectrum
from ctrserve.reporting.html import Section, render_report

_MAX_CELL_LENGTH = 40
_MAX_LINES = 8  # in one plot


def render_html_report(report: Report) -> bytes:
    sections = [_build_latency_section(report)]
    if report.gates:
        sections.append(_build_gate_section(report))
    if report.pairs:
        sections.append(_build_pair_section(report, report.pairs))
    if report.cross_matrices:
        sections.append(_build_spectrum_section(report.cross_matrices))
    if report.parameters_by_part:
        sections.append(Section("Parameters", "", formatting.build_parameter_table(report)))
    notes = [formatting.NO_DIAGNOSTICS_NOTE] if report.architecture is None else []
    if report.fp32_flops:
        notes.append(formatting.describe_fp32_flops(report.fp32_flops))
    subtitle, costs = formatting.describe_model(report), formatting.format_costs(report)
    return render_report(report.path, subtitle, costs, sections, notes)


def _build_latency_section(report: Report) -> Section:
    series = {"context per row": [(point.rows, point.ms) for point in report.latency]}
    if points := [(p.rows, p.one_context_ms) for p in report.latency if p.one_context_ms]:
        series["one context"] = points
    plot = plot_lines(series, "rows per batch", "ms", log_x=True, log_y=True)
    table = formatting.build_latency_table(report)
    return Section("Latency", formatting.LATENCY_NOTE, table, [plot])


def _build_gate_section(report: Report) -> Section:
    table, note = formatting.build_gate_table(report.gates), formatting.describe_gates(report.gates)
    fractions = {f"layer {gate.layer}": gate.shares for gate in report.gates}
    plot = plot_stacked_bars(fractions, table.header[1:], "gate weight of each expert")
    return Section("Expert gate weights", note, table, [plot], is_warning=report.collapsed)


def _build_pair_section(report: Report, pairs: Pairs) -> Section:
    table = formatting.build_pair_table(pairs)
    rows = [[truncate_text(cell, _MAX_CELL_LENGTH) for cell in row] for row in table.rows]
    plot = plot_heatmap(pairs.features, pairs.strengths, "interaction strength of each pair")
    note = formatting.describe_pairs(report, pairs)
    return Section("Feature pairs", note, table._replace(rows=rows), [plot])


def _build_spectrum_section(spectra: list[Spectrum]) -> Section:
    """Use one plot per mixture layer, or a few plots for all matrices of other layer types."""
    plots = []
    layers = groupby(spectra, lambda spectrum: spectrum.expert and spectrum.layer)
    for group in (g for _, layer in layers for g in batched(layer, _MAX_LINES, strict=False)):
        series = {
            formatting.format_matrix_name(spectrum): list(enumerate(spectrum.singular_values, 1))
            for spectrum in group
        }
        plots.append(plot_lines(series, "index, largest first", "singular value", log_x=True))
    table = formatting.build_spectrum_table(spectra)
    return Section(formatting.format_spectra_title(spectra), formatting.SPECTRA_NOTE, table, plots)

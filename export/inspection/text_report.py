"""The report for a terminal."""

import textwrap

from ctrserve.common.errors import escape_invisible
from ctrserve.export.inspection import formatting
from ctrserve.export.inspection.report import Report
from ctrserve.reporting.text_table import Table, format_table

_LINE_WIDTH = 96
_MAX_LISTED_VALUES = 8


def format_text_report(report: Report) -> str:
    blocks = [
        f"{escape_invisible(report.path)}: {formatting.describe_model(report)}",
        format_table([], list(formatting.format_costs(report).items())),
    ]
    if report.fp32_flops:
        blocks.append(textwrap.fill(formatting.describe_fp32_flops(report.fp32_flops), _LINE_WIDTH))
    if report.parameters_by_part:
        blocks.append(format_table(*formatting.build_parameter_table(report)))
    table = formatting.build_latency_table(report)
    blocks.append(_format_section("Latency", formatting.LATENCY_NOTE, table))
    if report.architecture is None:
        blocks.append(formatting.NO_DIAGNOSTICS_NOTE)
    if gates := report.gates:
        note, table = formatting.describe_gates(gates), formatting.build_gate_table(gates)
        blocks.append(_format_section("Expert gate weights", note, table))
    if pairs := report.pairs:
        note = formatting.describe_pairs(report, pairs)
        blocks.append(_format_section("Strongest pairs", note, formatting.build_pair_table(pairs)))
    if spectra := report.cross_matrices:
        table = formatting.build_spectrum_table(spectra)
        blocks.append(
            _format_section(
                formatting.format_spectra_title(spectra), formatting.SPECTRA_NOTE, table
            )
        )
        leading_values = [
            [
                formatting.format_matrix_name(s),
                " ".join(f"{v:.3g}" for v in s.singular_values[:_MAX_LISTED_VALUES]),
            ]
            for s in spectra
        ]
        blocks.append(format_table(["matrix", "leading singular values"], leading_values, 2))
    return "\n\n".join(blocks)


def _format_section(title: str, note: str, table: Table) -> str:
    wrapped_note = textwrap.fill(note, _LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    return f"{title}\n{wrapped_note}\n\n{format_table(*table)}"

"""The report's sentences and tables, used by both the text and the HTML output."""

from typing import Any

from ctrserve.common.errors import escape_invisible
from ctrserve.export.inspection.report import Report
from ctrserve.reporting.diagnostics_schema import Gate, Pairs, Spectrum
from ctrserve.reporting.text_table import Table

LATENCY_NOTE = "ONNX Runtime on one CPU thread of this machine, without encoding or HTTP."
SPECTRA_NOTE = (
    "The 90% rank captures 90% of a matrix's squared norm, which includes the residue of its"
    " random initialization. On rows, it captures 90% of the variance of W x over the sample: when"
    " that rank is low, the matrix can be factored at little loss."
)
NO_DIAGNOSTICS_NOTE = (
    "This bundle has no diagnostics, so its cross matrices, pairs and experts are not shown."
)
_IDLE_THRESHOLD = 0.1  # as a fraction of the uniform gate weight


def describe_model(report: Report) -> str:
    return escape_invisible(f"{report.kind}, {report.precision}, {report.features} features")


def describe_fp32_flops(fp32_flops: dict[str, Any]) -> str:
    reasons = "; ".join(f"{part:.1%} in {reason}" for reason, part in fp32_flops["reasons"].items())
    text = f"{fp32_flops['fraction']:.1%} of the FLOPs stayed in fp32" + (
        reasons and f": {reasons}"
    )
    note = " Loops and branches also stayed in fp32, and are not counted."
    return f"{text}.{note if fp32_flops['omits_subgraphs'] else ''}"


def format_costs(report: Report) -> dict[str, str]:
    trained_flops = report.trained_flops_per_row
    return {
        "Parameters": f"{report.parameters:,}",
        **({} if trained_flops is None else {"FLOPs per row, as trained": f"{trained_flops:,}"}),
        "FLOPs per row, as served": f"{report.flops_per_row:,}",
        "Graph and weights": _format_size(report.weight_bytes),
        "Whole bundle": _format_size(report.bundle_bytes),
    }


def _format_size(byte_count: int) -> str:
    exponent = min((len(str(byte_count)) - 1) // 3, 3)
    return f"{byte_count / 1000**exponent:.1f} {('bytes', 'kB', 'MB', 'GB')[exponent]}"


def build_parameter_table(report: Report) -> Table:
    counts = report.parameters_by_part.items()
    rows = [[name, f"{count:,}", f"{count / report.parameters:.1%}"] for name, count in counts]
    return Table(["component", "parameters", "fraction"], rows)


def build_latency_table(report: Report) -> Table:
    header, rows = ["rows", "ms", "rows per second"], []
    for point in report.latency:
        context_cells = [] if point.one_context_ms is None else [f"{point.one_context_ms:.3f}"]
        throughput = f"{1000 * point.rows / point.ms:,.0f}"
        rows.append([f"{point.rows:,}", f"{point.ms:.3f}", throughput, *context_cells])
    return Table([*header, "ms, one context"][: len(rows[0])], rows, 0)


def format_spectra_title(spectra: list[Spectrum]) -> str:
    return "Cross matrices" if spectra[0].name is None else "Weight matrices"


def format_matrix_name(spectrum: Spectrum) -> str:
    if spectrum.name is not None:
        return escape_invisible(spectrum.name)
    return f"layer {spectrum.layer}" + (f", expert {spectrum.expert}" if spectrum.expert else "")


def build_spectrum_table(spectra: list[Spectrum]) -> Table:
    has_ranks_on_rows = any(s.rank_90_on_rows is not None for s in spectra)
    size_header = "width" if spectra[0].height is None else "inputs x outputs"
    header = ["matrix", size_header, "largest", "smallest shown", "90% rank", "on rows"]
    rows = [
        [
            format_matrix_name(s),
            str(s.width) if s.height is None else f"{s.width} x {s.height}",
            f"{s.singular_values[0]:.3g}",
            f"{s.singular_values[-1]:.3g}",
            str(s.rank_90 or f"over {len(s.singular_values)}"),
            *([str(s.rank_90_on_rows or "")] if has_ranks_on_rows else []),
        ]
        for s in spectra
    ]
    return Table(header[: len(rows[0])], rows)


def describe_pairs(report: Report, pairs: Pairs) -> str:
    text = (
        "A pair's strength is the standard deviation of its interaction term in the logit,"
        f" estimated on {pairs.rows} sample rows."
    )
    if len(pairs.features) < report.features:
        text += (
            f" It covers the {len(pairs.features)} features with the largest effect on the logit."
        )
    return text


def build_pair_table(pairs: Pairs) -> Table:
    rows = [[pair.first, pair.second, f"{pair.strength:.3f}"] for pair in pairs.strongest]
    return Table(["feature", "with", "strength"], rows, 2)


def build_gate_table(gates: list[Gate]) -> Table:
    header = ["layer", *(f"expert {k}" for k in range(1, len(gates[0].shares) + 1))]
    return Table(header, [[str(g.layer), *(f"{s:.1%}" for s in g.shares)] for g in gates])


def describe_gates(gates: list[Gate]) -> str:
    expert_count = len(gates[0].shares)
    if expert_count == 1:
        return "There is one expert, so there is no gate distribution."
    hint = "Train with balance_loss = 0.01 or more, or with fewer experts."
    collapsed_layers = [
        f"in layer {g.layer}, expert {g.shares.index(max(g.shares)) + 1} has {max(g.shares):.1%}"
        for g in gates
        if g.collapsed
    ]
    if collapsed_layers:
        return f"The mixture has collapsed onto one expert: {'; '.join(collapsed_layers)}. {hint}"
    idle_experts = [
        f"expert {expert} of layer {gate.layer}"
        for gate in gates
        for expert, weight in enumerate(gate.shares, 1)
        if weight < _IDLE_THRESHOLD / expert_count
    ]
    if idle_experts:
        return f"Several experts are in use, but these are idle: {', '.join(idle_experts)}. {hint}"
    return "Every expert is in use."

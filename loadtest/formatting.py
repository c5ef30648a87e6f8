"""A load test's report as text. The HTML report uses the same sentences and tables."""

import math

from ctrserve.common.errors import escape_invisible
from ctrserve.loadtest.results import Report, Step
from ctrserve.loadtest.server_metrics import ServerTimes
from ctrserve.reporting.text_table import Table, format_table

_CLOSED_LOOP_NOTE = (
    "At full speed each connection waits for its response before it sends again. That measures"
    " capacity; to measure latency, pass --rate or --slo-p99-ms."
)


def format_text_report(report: Report) -> str:
    blocks = [describe_setup(report), format_table(*build_step_table(report))]
    if server_times := report.headline.server:
        table = format_table(*build_server_table(server_times))
        blocks.append(f"Server metrics at {format_offered_rate(report.headline)}:\n{table}")
    blocks += describe_results(report)
    blocks += [f"Warning: {text}" for text in report.collect_warnings()]
    return "\n\n".join(blocks)


def describe_setup(report: Report) -> str:
    model = escape_invisible(f"{report.kind}, {report.precision}, {report.device}")
    return (
        f"{report.url}: version {report.version}, {model}.\n"
        f"{report.rows:,} {'row' if report.rows == 1 else 'rows'} per request, as {report.format},"
        f" over {report.connections:,} connections, {report.headline.seconds:g} s per step."
    )


def describe_results(report: Report) -> list[str]:
    step, slo_ms, sentences = report.headline, report.slo_p99_ms, []
    if slo_ms and report.max_rate:
        sentences.append(
            f"The highest rate tried with p99 within {slo_ms:g} ms is"
            f" {format_number(report.max_rate)} requests per second:"
            f" {format_number(step.rows_per_second)} scores per second."
        )
    elif slo_ms:
        sentences.append(f"No rate tried kept p99 within {slo_ms:g} ms with almost no errors.")
    elif step.rate is None:
        sentences.append(_CLOSED_LOOP_NOTE)
    if cost := report.cost_per_million_scores:
        sentences.append(
            f"At {report.price_per_hour:g} per hour and {format_offered_rate(step)}, a million"
            f" scores cost {format_number(cost)}."
        )
    return sentences


def build_step_table(report: Report) -> Table:
    header = ["offered", "scored/s", "p50 ms", "p90", "p99", "p99.9", "max", "errors", "batch rows"]
    rows = []
    for step in report.steps:
        latencies_ms = step.p50_ms, step.p90_ms, step.p99_ms, step.p999_ms, step.max_ms
        flags = ["generator limit"] if step.generator.was_the_limit else []
        if report.slo_p99_ms and step.rate:
            flags.append("met" if step.meets_slo(report.slo_p99_ms) else "missed")
        batch_size = format_number(step.server.batch_rows.mean if step.server else None)
        cells = [*map(format_number, (step.requests_per_second, *latencies_ms)), f"{step.errors:,}"]
        rows.append([format_offered_rate(step), *cells, batch_size, ", ".join(flags)])
    return Table([*header, ""], rows)


def build_server_table(server_times: ServerTimes) -> Table:
    summaries = {f"{stage}, ms": summary for stage, summary in server_times.stage_ms.items()}
    summaries["rows per batch"] = server_times.batch_rows
    rows = [[name, *map(format_number, (s.mean, s.p50, s.p99))] for name, s in summaries.items()]
    return Table(["", "mean", "p50", "p99"], rows)


def format_offered_rate(step: Step) -> str:
    return f"{format_number(step.rate)}/s" if step.rate else "full speed"


def format_number(value: float | None) -> str:
    """Format `value` with at least three significant digits and no exponent."""
    if not value:
        return "-" if value is None else "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"

"""A load test's report as one self-contained HTML page."""

from markupsafe import Markup

from ctrserve.loadtest import formatting
from ctrserve.loadtest.formatting import format_number
from ctrserve.loadtest.results import Report, Step
from ctrserve.reporting.charts import plot_lines
from ctrserve.reporting.html import Section, render_report

_LATENCY_NOTE = "Latency is measured from a request's due time, so it includes any wait to be sent."
_STAGE_NOTE = "decode, queue and total are per request; encode and inference are per batch."


def render_html_report(report: Report) -> bytes:
    step = report.headline
    rate = formatting.format_offered_rate(step)
    key_metrics = {
        "Requests per second": format_number(step.requests_per_second),
        "Scores per second": format_number(step.rows_per_second),
        "p50": f"{format_number(step.p50_ms)} ms",
        "p99": f"{format_number(step.p99_ms)} ms",
        "Errors": f"{step.errors:,}",
    }
    if report.cost_per_million_scores:
        key_metrics["Cost per million"] = format_number(report.cost_per_million_scores)
    note = f"{_LATENCY_NOTE} The timeline shows the step at {rate}."
    plots = [_plot_latency_by_rate(report), _plot_timeline(step)]
    sections = [Section("Latency", note, formatting.build_step_table(report), plots)]
    if step.server:
        table = formatting.build_server_table(step.server)
        sections.append(Section(f"Server metrics at {rate}", _STAGE_NOTE, table))
    title, subtitle = f"Load test of {report.model}", formatting.describe_setup(report)
    notes = formatting.describe_results(report)
    return render_report(title, subtitle, key_metrics, sections, notes, report.collect_warnings())


def _plot_latency_by_rate(report: Report) -> Markup:
    steps = [step for step in report.steps if step.rate] or report.steps
    rates = [step.rate or step.requests_per_second for step in steps]
    latencies = {
        "p50": [step.p50_ms for step in steps],
        "p99": [step.p99_ms for step in steps],
        "p99.9": [step.p999_ms for step in steps],
    }
    series = {
        name: [(rate, ms) for rate, ms in zip(rates, values, strict=True) if ms]
        for name, values in latencies.items()
    }
    if report.slo_p99_ms:
        series["SLO"] = [(0, report.slo_p99_ms), (max(rates), report.slo_p99_ms)]
    return plot_lines(series, "requests per second", "latency, ms", log_y=True)


def _plot_timeline(step: Step) -> Markup:
    series = {
        "median": [(due_time, median_ms) for due_time, median_ms, _ in step.timeline],
        "max": [(due_time, max_ms) for due_time, _, max_ms in step.timeline],
    }
    return plot_lines(series, "elapsed time, s", "latency, ms", log_y=True)

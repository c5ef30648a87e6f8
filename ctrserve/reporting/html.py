"""Self-contained HTML reports. The template escapes every string that is not `Markup`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ctrserve.common.errors import UserError
from ctrserve.common.filesystem import create_file_atomically
from ctrserve.reporting.text_table import Table


class Section(NamedTuple):
    heading: str
    note: str
    table: Table
    plots: Sequence[Markup] = ()
    is_warning: bool = False


def render_report(
    title: str,
    subtitle: str,
    key_metrics: Mapping[str, str],
    sections: Sequence[Section],
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> bytes:
    """Render a UTF-8 document that runs no script and loads no external resource."""
    loader = PackageLoader("ctrserve.reporting")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    document = environment.get_template("report.html").render(
        title=title,
        subtitle=subtitle,
        key_metrics=key_metrics,
        sections=sections,
        notes=notes,
        warnings=warnings,
    )
    return document.encode(errors="replace")


def open_report_file(path: Path | None) -> AbstractContextManager[BinaryIO | None]:
    """Open `path` for an atomic write, unless it is None. Only an HTML file is overwritten."""
    if path is None:
        return nullcontext()
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{path} already exists and is not an .html file; choose another name")
    return create_file_atomically(path, replace=True)

"""Epoch progress on stderr: a progress bar on a terminal, and otherwise one line per epoch."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

_LOG_LINE_FORMAT = "{desc}: {n_fmt} rows in {elapsed}{postfix}"


@contextmanager
def open_progress_bar(description: str, row_count: int) -> Iterator[tqdm]:
    is_terminal = sys.stderr.isatty()
    with tqdm(
        desc=description,
        total=row_count,
        unit=" rows",
        unit_scale=True,
        mininterval=0.5,
        file=sys.stderr if is_terminal else io.StringIO(),
        bar_format=None if is_terminal else _LOG_LINE_FORMAT,
    ) as progress_bar:
        yield progress_bar
        if not is_terminal:
            print(progress_bar, file=sys.stderr)

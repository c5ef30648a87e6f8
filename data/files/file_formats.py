"""Identification of a file's format, including the formats that are not supported."""

import gzip
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

from ctrserve.common.errors import UserError
from ctrserve.data.files.table import is_gzip_path

_PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
NON_CSV_SUFFIXES = (
    *_PARQUET_SUFFIXES, *_JSON_LINES_SUFFIXES,
    ".arrow", ".feather", ".orc", ".avro", ".npy", ".npz", ".pkl",
    ".xlsx", ".xls", ".ods", ".gz", ".zip", ".bz2", ".xz", ".zst", ".7z", ".tar", ".tgz",
)  # fmt: skip
_PARQUET_MAGIC = b"PAR1"
_HEAD_BYTES = 4096
_SPARSE_LINE = rb"(#.*\n)*[-+]?[\d.]+([ \t]+qid:\d+)?([ \t]+%b:[-+\d.eE]+)+(\s|$)"
_UNSUPPORTED_FORMATS = {
    # A record is a 64-bit length, a 32-bit checksum, and a message that starts with field 1.
    "a TFRecord file": rb"(?s)(?!\0{4}).{4}\0{4}.{4}\n",
    "libffm text": _SPARSE_LINE % rb"\w+:\w+",
    "libsvm text": _SPARSE_LINE % rb"\d+",
    "Vowpal Wabbit text": rb"[-+]?[\d.]+( [^|\s]+)* \|\w* \S",
    "an ORC file": rb"ORC[\0-\x1f]",
    "an Avro file": rb"Obj\x01",
    "an Arrow IPC file": rb"ARROW1\0|\xff{4}",
    "a Hadoop SequenceFile": rb"SEQ\x06",
    "a ZIP archive or a workbook": rb"PK\x03\x04",
    "a gzip file without the extension .gz": rb"\x1f\x8b",
    "a Zstandard file": rb"\x28\xb5\x2f\xfd",
}


def is_parquet_file(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC:
            file.seek(-len(_PARQUET_MAGIC), os.SEEK_END)
            if file.read() == _PARQUET_MAGIC:
                return True
    return get_format_suffix(path) in _PARQUET_SUFFIXES


def is_json_lines_file(path: Path) -> bool:
    return get_format_suffix(path) in _JSON_LINES_SUFFIXES


def get_format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def reject_unsupported_format(path: Path) -> None:
    """Raise an error that names the format of `path`, if it is a known unsupported one.

    Call it only after reading has failed, because valid text can start like these formats.
    """
    head = b""
    open_file = gzip.open if is_gzip_path(path) else open
    with suppress(OSError, EOFError, zlib.error), open_file(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    for description, pattern in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, head):
            raise UserError(
                f"{path} is {description}, which is not supported; convert it to CSV or Parquet"
                " with one column for each feature"
            )

"""The options of every command that reads DATA, which are the keys of a config's `[file]`."""

import argparse

DATA_HELP = "a CSV, TSV, Parquet or JSON Lines file, a directory of such files, or a quoted glob"
_DEST_PREFIX = "file."


def add_file_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "format of text files", "Each overrides the key of its name in the config's [file]."
    )

    def add_option(key: str, **settings: object) -> None:
        flag = f"--{key.replace('_', '-')}"
        group.add_argument(flag, dest=_DEST_PREFIX + key, **settings)  # type: ignore[arg-type]

    add_option(
        "separator", type=_decode_escapes, metavar="TEXT", help=r"between columns, as :: or \x01"
    )
    add_option("decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add_option(
        "null_values",
        type=lambda text: text.split(","),
        action="extend",
        metavar="A,B",
        help="the cells that mean a missing value",
    )
    add_option("encoding", metavar="NAME", help="such as utf-16 or cp1252 (default: utf-8)")
    add_option(
        "quoting", action=argparse.BooleanOptionalAction, help="whether quotes enclose values"
    )


def add_check_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--check",
        nargs=2,
        metavar=("ROWS", "EXPECTED"),
        help="raw rows, and your own predictions for them; nothing is saved unless they match",
    )
    group.add_argument(
        "--no-check", dest="check", action="store_const", const=False, help="skip that comparison"
    )


def bind_file_options(options: argparse.Namespace, *data_names: str) -> None:
    """Move the file options in `options` into each DATA argument in `data_names` that is set."""
    from ctrserve.data.files.source import DataSource

    values = vars(options)
    file_options = {
        name.removeprefix(_DEST_PREFIX): values.pop(name)
        for name in list(values)
        if name.startswith(_DEST_PREFIX)
    }
    for name in data_names:
        if isinstance(values[name], list):
            values[name] = tuple(DataSource(data, **file_options) for data in values[name])
        elif values[name] not in (None, False):
            values[name] = DataSource(values[name], **file_options)


def _decode_escapes(text: str) -> str:
    """Decode an escape such as \\t or \\x01, since a control character is difficult to type."""
    is_escape = len(text) > 1 and text.startswith("\\")
    return text.encode("ascii").decode("unicode_escape") if is_escape else text

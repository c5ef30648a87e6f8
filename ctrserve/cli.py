"""The command line: dispatches the command, and prints a user error as one line on stderr."""

import argparse
import errno
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from ctrserve.common.errors import UserError
from ctrserve.interrupts import normalize_interrupts

# Each is a module of `ctrserve.commands`.
_COMMANDS = {
    "demo": "demo",
    "train": "train",
    "import": "import_",
    "export": "export",
    "shrink": "shrink",
    "inspect": "inspect",
    "score": "score",
    "evaluate": "evaluate",
    "serve": "serve",
    "route": "route",
    "loadtest": "loadtest",
}
_TRAIN_EXTRA_MODULES = {
    "onnx",
    "onnx_ir",
    "onnxscript",
    "safetensors",
    "tomli_w",
    "torch",
    "tqdm",
    "yaml",
}
_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141
_FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _VersionAction(argparse.Action):
    """argparse's own action would have every command look the package version up, which is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_args: object, **_kwargs: object) -> None:
        from ctrserve.runtime.package_version import PACKAGE_VERSION

        print(f"ctrserve {PACKAGE_VERSION}")
        parser.exit()


class _CommandParser(argparse.ArgumentParser):
    """Adds its arguments when its command is selected, since some need a slow import."""

    module: ModuleType

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.module.add_arguments(self)
        self.set_defaults(command=self.module.run_command)
        return super().parse_known_args(args, namespace)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ctrserve", description="Train, export and serve click-through-rate models."
    )
    parser.add_argument(
        "--version",
        action=_VersionAction,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the version and exit",
    )
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=_CommandParser
    )
    for name, module_name in _COMMANDS.items():
        module = import_module(f"ctrserve.commands.{module_name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        commands.add_parser(name, help=summary, description=module.__doc__).module = module
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with normalize_interrupts():
            options = _build_parser().parse_args(arguments)
            options.command(options)
            sys.stdout.flush()
    except UserError as error:
        return _report_error(str(error))
    except ModuleNotFoundError as error:
        if error.name not in _TRAIN_EXTRA_MODULES:
            raise
        return _report_error(
            "this needs the train extra: run `pip install '.[train]'` in the checkout"
        )
    except BrokenPipeError:  # as in `ctrserve score ... | head`
        _flush_or_drop_stdout()
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        _flush_or_drop_stdout()
        return _report_error(_format_os_error(error))
    except KeyboardInterrupt:
        print("ctrserve: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
    finally:
        if arguments is None:  # the process ends now, and PyTorch takes a while to unload
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    return 0


def _format_os_error(error: OSError) -> str:
    cause = error.strerror or str(error)
    if error.errno not in _FULL_DISK_ERRNOS:
        return f"{error.filename}: {cause}" if error.filename else cause
    is_temporary = error.filename == tempfile.gettempdir()
    hint = "set TMPDIR to another directory" if is_temporary else "write to another disk"
    return f"cannot write {error.filename or 'the output'}: {cause}; free some space, or {hint}"


def _flush_or_drop_stdout() -> None:
    """Otherwise Python retries the flush at exit, and prints a warning."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _report_error(message: str) -> int:
    print(f"ctrserve: {message}", file=sys.stderr)
    return 1

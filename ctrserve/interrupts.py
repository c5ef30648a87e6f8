"""Ctrl-C as one `KeyboardInterrupt`, even if a library wraps or drops the exception."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RETRY_SECONDS = 0.05


@contextmanager
def normalize_interrupts() -> Iterator[None]:
    """Imports and tracers wrap the exception in their own, and callbacks from C drop it."""
    was_interrupted = False

    def handle_signal(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    def handle_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            retry = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
            retry.daemon = True
            retry.start()
        else:
            previous_hook(unraisable)

    previous_hook, sys.unraisablehook = sys.unraisablehook, handle_unraisable
    previous_handler = signal.getsignal(signal.SIGINT)
    if previous_handler is signal.default_int_handler:  # a background job ignores the signal
        signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    except Exception:
        if was_interrupted:
            raise KeyboardInterrupt from None
        raise
    finally:
        sys.unraisablehook = previous_hook
        signal.signal(signal.SIGINT, previous_handler)

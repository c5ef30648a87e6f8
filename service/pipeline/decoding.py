"""Decoding a request within the limits of a size class of the memory budget.

A body's length does not bound its decoded size: it may be compressed, or have a large context. So
it is decoded with the class's limits, and moves up to the next class if it exceeds them.
"""

from functools import lru_cache

from ctrserve.common.errors import FeatureError
from ctrserve.service.codecs.base import DecodedRequest
from ctrserve.service.errors import MalformedRequestError, RequestError, RequestTooLargeError
from ctrserve.service.monitoring.logs import log_failure
from ctrserve.service.pipeline.jobs import RawRequest
from ctrserve.service.pipeline.memory_budget import SIZE_CLASS_BYTES
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion

_BYTES_PER_VALUE = 8
_MAX_INLINE_ROWS = 4096  # even for a narrow model, more rows take milliseconds to decode


class RequestDecoder:
    """Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._get_limits = lru_cache(maxsize=256)(self._create_limits)

    def get_max_parsed_bytes(self, version: LoadedVersion, size_class: int) -> int:
        width = version.parser.width
        return self._get_limits(width, size_class).max_rows * width * _BYTES_PER_VALUE

    def decode_request(self, raw: RawRequest, size_class: int) -> DecodedRequest | None:
        """Return None if the request needs a larger size class. This may change `raw.version`."""
        limits = self._get_limits(raw.version.parser.width, size_class)
        try:
            return raw.codec.decode_request(raw.body, raw.version, limits)
        except RequestTooLargeError as error:
            if size_class == len(SIZE_CLASS_BYTES):
                raise
            clear_tracebacks(error)
            return None
        except FeatureError as error:
            # An unpinned request must not fail only because it was routed to the canary.
            live_version = raw.watcher.model.live
            if raw.is_unpinned and live_version is not None and raw.version is not live_version:
                clear_tracebacks(error)
                canary_version, raw.version = raw.version, live_version
                request = self.decode_request(raw, size_class)
                canary_version.counters.canary_fallbacks[0] += 1
                return request
            raise
        except RequestError:
            raise
        except Exception as error:
            log_failure("a request could not be decoded", error, model=raw.version.name)
            raise MalformedRequestError("the body could not be decoded") from error

    def _create_limits(self, width: int, size_class: int) -> Settings:
        settings = self._settings
        if size_class == len(SIZE_CLASS_BYTES):
            return settings
        max_bytes = SIZE_CLASS_BYTES[size_class]
        max_rows = min(settings.max_rows, max_bytes // (width * _BYTES_PER_VALUE))
        limits = {
            "max_body_mb": min(settings.max_body_mb, max_bytes / 2**20),
            "max_rows": max_rows if size_class else min(max_rows, _MAX_INLINE_ROWS),
        }
        return settings.model_copy(update=limits)


def clear_tracebacks(error: BaseException | None) -> None:
    """Free the frames of a chain of errors, which hold the body and often form a reference cycle."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__

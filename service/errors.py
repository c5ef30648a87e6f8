"""The outcomes of a request, and the errors that cause them. Each transport maps them to its codes."""

from enum import IntEnum
from typing import ClassVar

from ctrserve.common.errors import FeatureError, LimitError


class Outcome(IntEnum):
    """The values are consecutive, because they index the request counters."""

    SCORED = 0
    MALFORMED = 1
    UNAUTHORIZED = 2
    NOT_FOUND = 3
    RECEIVE_TIMEOUT = 4
    TOO_LARGE = 5
    INVALID_FEATURE = 6
    OVERLOADED = 7
    CLIENT_DISCONNECTED = 8
    UNAVAILABLE = 9
    DEADLINE_EXCEEDED = 10


class RequestError(Exception):
    """A failure of one request. The client receives its message."""

    outcome: ClassVar[Outcome]


class MalformedRequestError(RequestError):
    outcome = Outcome.MALFORMED


class UnauthorizedError(RequestError):
    outcome = Outcome.UNAUTHORIZED


class NotFoundError(RequestError):
    outcome = Outcome.NOT_FOUND


class ReceiveTimeoutError(RequestError):
    outcome = Outcome.RECEIVE_TIMEOUT


class RequestTooLargeError(RequestError):
    outcome = Outcome.TOO_LARGE


class OverloadedError(RequestError):
    outcome = Outcome.OVERLOADED


class ClientDisconnectedError(RequestError):
    outcome = Outcome.CLIENT_DISCONNECTED


class UnavailableError(RequestError):
    outcome = Outcome.UNAVAILABLE


class DeadlineExceededError(RequestError):
    outcome = Outcome.DEADLINE_EXCEEDED


def get_outcome(error: RequestError | FeatureError) -> Outcome:
    if isinstance(error, RequestError):
        return error.outcome
    return Outcome.TOO_LARGE if isinstance(error, LimitError) else Outcome.INVALID_FEATURE

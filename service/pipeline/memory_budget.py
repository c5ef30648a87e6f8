"""The memory budget of a worker, for bodies, parsed values, and the buffers of connections.

Each size class has an equal share, so large requests cannot take the memory of small ones. When a
share is used up, its claims wait in FIFO order, and a stalled client loses its claim to them. One
claim at a time may overdraw the share: it lets a request of any legal size finish, and prevents a
deadlock among partially received bodies.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Callable

from ctrserve.service.errors import OverloadedError, ReceiveTimeoutError, RequestError
from ctrserve.service.settings import Settings

SIZE_CLASS_BYTES = (2**20, 2**23)
"""The upper bounds of all size classes but the last."""

MAX_UNCLAIMED_BYTES = 2**14
"""A buffer up to this size needs no claim: it is comparable to the connection's own memory."""

# A client is stalled if it transfers less than this many bytes in this time.
_MIN_PROGRESS_BYTES, _STALL_SECONDS = 2**18, 1.0
# Waiting claims hold what was read before they paused. Past this multiple of a share, reject more.
_MAX_SHARE_MULTIPLE = 1.5
_SWEEP_INTERVAL_SECONDS = 0.25

type RevocationHandler = Callable[[RequestError], None] | None


class _Share:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.used_bytes = limit_bytes, 0
        self.overdrawing_claim: Claim | None = None
        # Each maps to the bytes that it needs, its continuation, and when it began to wait.
        self.waiting_claims: dict[Claim, tuple[int, Callable[[], None], float]] = {}
        # Each maps to the time of its last progress, and its buffered bytes at that time.
        self.transferring_claims: dict[Claim, tuple[float, int]] = {}

    def count_shared_bytes(self) -> int:
        """Return the bytes of all claims but the overdrawing one."""
        claim = self.overdrawing_claim
        return self.used_bytes - (0 if claim is None else claim.byte_count)

    def try_grant(self, claim: Claim, byte_count: int) -> bool:
        if self.used_bytes + byte_count > self.limit_bytes:
            if self.overdrawing_claim in (None, claim):
                self.overdrawing_claim = claim
            elif self.count_shared_bytes() + byte_count > self.limit_bytes:
                return False
        self.used_bytes += byte_count
        claim.byte_count += byte_count
        return True


class MemoryBudget:
    """Belongs to the event loop on which it is created."""

    def __init__(self, settings: Settings, release_free_memory: Callable[[], None]) -> None:
        class_count = len(SIZE_CLASS_BYTES) + 1
        share_bytes = int(settings.memory_budget_mb * 2**20 / class_count)
        self.shares = [_Share(share_bytes) for _ in range(class_count)]
        self._max_wait_seconds = settings.receive_seconds
        self._release_free_memory = release_free_memory
        self._loop = asyncio.get_running_loop()
        self._is_sweep_scheduled = self._is_grant_scheduled = False
        self._was_used = False
        # It advances with the sweeps, so a pause of the worker makes no client look stalled.
        self.clock_seconds = 0.0

    @property
    def used_bytes(self) -> int:
        return sum(share.used_bytes for share in self.shares)

    def create_claim(self, expected_bytes: int, on_revoked: RevocationHandler) -> Claim:
        """Return an empty claim. `on_revoked` is called if it stalls or waits too long."""
        self._was_used = True
        if not self._is_sweep_scheduled:
            self._schedule_sweep()
        return Claim(self, bisect_left(SIZE_CLASS_BYTES, expected_bytes), on_revoked)

    def schedule_grants(self) -> None:
        """Defer the continuations, so that none runs inside another request's call stack."""
        if not self._is_grant_scheduled:
            self._is_grant_scheduled = True
            self._loop.call_soon(self._grant_waiting_claims)

    def revoke_stalled_claims(self, share: _Share) -> None:
        deadline = self.clock_seconds - _STALL_SECONDS
        for claim, (progress_at, _) in list(share.transferring_claims.items()):
            if progress_at < deadline:
                claim.revoke(
                    ReceiveTimeoutError(
                        f"the transfer stalled for {_STALL_SECONDS:g} s"
                        " while other requests needed its memory"
                    )
                )

    def _grant_waiting_claims(self) -> None:
        self._is_grant_scheduled = False
        for share in self.shares:
            for claim, (byte_count, resume, _) in list(share.waiting_claims.items()):
                if claim in share.waiting_claims and share.try_grant(claim, byte_count):
                    del share.waiting_claims[claim]
                    resume()

    def _schedule_sweep(self) -> None:
        self._is_sweep_scheduled = True
        self._loop.call_later(_SWEEP_INTERVAL_SECONDS, self._sweep_claims)

    def _sweep_claims(self) -> None:
        """Run periodically while the budget is in use, so that no claim needs its own timer."""
        if not (self._was_used or self.used_bytes):
            self._is_sweep_scheduled = False
            self._release_free_memory()
            return
        self._was_used = False
        self.clock_seconds += _SWEEP_INTERVAL_SECONDS
        self._schedule_sweep()
        deadline = self.clock_seconds - self._max_wait_seconds
        for share in self.shares:
            if share.waiting_claims or share.count_shared_bytes() > share.limit_bytes:
                self.revoke_stalled_claims(share)
            for claim, (_, _, waiting_since) in list(share.waiting_claims.items()):
                if waiting_since < deadline:
                    claim.revoke(_make_exhausted_error())


class Claim:
    """The memory that one request or connection holds. Its owner must call `release`."""

    __slots__ = ("_budget", "_share", "byte_count", "on_revoked", "size_class")

    def __init__(
        self, budget: MemoryBudget, size_class: int, on_revoked: RevocationHandler
    ) -> None:
        self._budget, self._share = budget, budget.shares[size_class]
        self.size_class, self.byte_count = size_class, 0
        self.on_revoked = on_revoked

    def resize(self, byte_count: int, min_size_class: int = 0) -> None:
        """Record the memory that is already held. The claim may move up to a larger size class."""
        share = self._share
        size_class = max(min_size_class, bisect_left(SIZE_CLASS_BYTES, byte_count))
        if size_class > self.size_class:
            self._leave_share()
            self.size_class = size_class
            share = self._share = self._budget.shares[size_class]
        elif byte_count < self.byte_count and share.waiting_claims:
            self._budget.schedule_grants()
        share.used_bytes += byte_count - self.byte_count
        self.byte_count = byte_count
        if share.overdrawing_claim is self and share.used_bytes <= share.limit_bytes:
            share.overdrawing_claim = None

    def acquire(self, byte_count: int, resume: Callable[[], None]) -> bool:
        """Add `byte_count` and return True, or return False and call `resume` once it is added.

        With a `byte_count` of 0, this asks whether the owner may continue to read.
        """
        share = self._share
        if share.try_grant(self, byte_count):
            return True
        self.end_transfer()  # a paused client is not stalled
        self._budget.revoke_stalled_claims(share)
        if share.try_grant(self, byte_count):
            return True
        self.check_limit()
        share.waiting_claims[self] = byte_count, resume, self._budget.clock_seconds
        return False

    def check_limit(self) -> None:
        """Raise if the share cannot keep this claim, even as one that waits."""
        share = self._share
        max_bytes = share.limit_bytes * _MAX_SHARE_MULTIPLE
        if not share.try_grant(self, 0) and share.count_shared_bytes() > max_bytes:
            raise _make_exhausted_error()

    def record_transfer(self, buffered_bytes: int) -> None:
        """Note that the owner waits for its client. A change in `buffered_bytes` is progress."""
        progress = self._share.transferring_claims.get(self)
        if progress is None or abs(buffered_bytes - progress[1]) >= _MIN_PROGRESS_BYTES:
            self._share.transferring_claims[self] = self._budget.clock_seconds, buffered_bytes

    def end_transfer(self) -> None:
        self._share.transferring_claims.pop(self, None)

    def revoke(self, error: RequestError) -> None:
        on_revoked = self.on_revoked
        self.release()
        if on_revoked is not None:
            on_revoked(error)

    def release(self) -> None:
        self._leave_share()
        self.on_revoked = None  # breaks the reference cycle with the owner

    def _leave_share(self) -> None:
        share = self._share
        share.used_bytes -= self.byte_count
        self.byte_count = 0
        share.transferring_claims.pop(self, None)
        if share.overdrawing_claim is self:
            share.overdrawing_claim = None
        if share.waiting_claims:
            share.waiting_claims.pop(self, None)
            self._budget.schedule_grants()


def _make_exhausted_error() -> OverloadedError:
    return OverloadedError("the memory for requests of this size is exhausted; try again shortly")

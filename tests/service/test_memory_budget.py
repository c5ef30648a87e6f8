"""The memory budget, with a fake clock and a manually stepped loop."""

import asyncio
import random
from collections import deque

import pytest

from ctrserve.service.errors import OverloadedError, ReceiveTimeoutError
from ctrserve.service.pipeline import memory_budget
from ctrserve.service.settings import Settings

MIB = 2**20
SHARE_BYTES = 32 * MIB


class Harness:
    def __init__(self, monkeypatch):
        self.now, self.release_count = 0.0, 0
        self._callbacks, self._timers = deque(), []
        monkeypatch.setattr(asyncio, "get_running_loop", lambda: self)
        self.budget = memory_budget.MemoryBudget(Settings(memory_budget_mb=96), self._count_release)

    def _count_release(self):
        self.release_count += 1

    def call_soon(self, callback):
        self._callbacks.append(callback)

    def call_later(self, delay_seconds, callback):
        self._timers.append((self.now + delay_seconds, callback))

    def advance_clock(self, seconds=0.0):
        end = self.now + seconds
        while self._callbacks or (self._timers and self._timers[0][0] <= end):
            if not self._callbacks:
                self.now, callback = self._timers.pop(0)
                self._callbacks.append(callback)
            self._callbacks.popleft()()
        self.now = end


class Upload:
    def __init__(self, harness, expected_bytes=32 * MIB):
        self.expected_bytes, self.error, self.is_paused = expected_bytes, None, False
        self.claim = harness.budget.create_claim(expected_bytes, self._set_error)

    def _set_error(self, error):
        self.error = error

    def receive_bytes(self, byte_count=0):
        self.claim.resize(self.claim.byte_count + byte_count)
        self.is_paused = not self.claim.acquire(0, self.receive_bytes)
        if not self.is_paused:
            self.claim.record_transfer(self.claim.byte_count)
        return self


@pytest.fixture
def harness(monkeypatch):
    return Harness(monkeypatch)


def fill_largest_share(harness):
    return [Upload(harness).receive_bytes(SHARE_BYTES) for _ in range(2)]


def test_one_claim_may_overdraw_and_others_wait_in_order(harness):
    _, overdrawing = fill_largest_share(harness)
    first, second = (Upload(harness).receive_bytes(MIB) for _ in range(2))
    overdrawing.receive_bytes(1000 * MIB)
    assert [upload.is_paused for upload in (overdrawing, first, second)] == [False, True, True]
    overdrawing.claim.release()
    harness.advance_clock()
    assert [upload.is_paused for upload in (first, second)] == [False, True]


def test_large_claims_leave_shares_of_smaller_ones_free(harness):
    fill_largest_share(harness)
    for size in (MIB, 8 * MIB):
        assert not any(Upload(harness, size).receive_bytes(size).is_paused for _ in range(4))


def test_claim_that_outgrows_its_class_moves_to_larger_share(harness):
    Upload(harness, 0).receive_bytes(MIB).receive_bytes(8 * MIB)
    assert [share.used_bytes for share in harness.budget.shares] == [0, 0, 9 * MIB]


def test_reservation_is_added_only_when_granted(harness):
    uploads, sizes = fill_largest_share(harness), []
    claim = harness.budget.create_claim(32 * MIB, None)
    assert not claim.acquire(5 * MIB, lambda: sizes.append(claim.byte_count))
    assert harness.budget.used_bytes == 2 * SHARE_BYTES
    uploads[1].claim.release()
    harness.advance_clock()
    assert sizes == [5 * MIB]


def test_stalled_upload_is_revoked_only_when_its_memory_is_needed(harness):
    slow, fast = fill_largest_share(harness)
    harness.advance_clock(20)
    assert slow.error is None
    fast.receive_bytes(MIB)
    other = Upload(harness).receive_bytes(MIB)
    harness.advance_clock(0.5)
    assert isinstance(slow.error, ReceiveTimeoutError)
    assert (fast.error, other.is_paused) == (None, False)


def test_trickling_upload_counts_as_stalled_and_paused_upload_does_not(harness):
    holder, trickling = fill_largest_share(harness)
    holder.claim.end_transfer()
    paused = Upload(harness).receive_bytes(MIB)
    while trickling.error is None:
        assert harness.now < 2
        trickling.receive_bytes(1000)
        harness.advance_clock(0.1)
    assert (holder.error, paused.error, paused.is_paused) == (None, None, False)


def test_waiting_is_bounded_in_bytes_and_in_time(harness):
    for upload in fill_largest_share(harness):
        upload.claim.end_transfer()
    waiting = [Upload(harness).receive_bytes(MIB) for _ in range(16)]
    with pytest.raises(OverloadedError):
        Upload(harness).receive_bytes(MIB)
    harness.advance_clock(29)
    assert not any(upload.error for upload in waiting)
    harness.advance_clock(2)
    assert all(isinstance(upload.error, OverloadedError) for upload in waiting)


def test_free_memory_is_released_once_when_budget_is_idle(harness):
    upload = Upload(harness).receive_bytes(MIB)
    harness.advance_clock(5)
    assert harness.release_count == 0
    upload.claim.release()
    harness.advance_clock(5)
    assert harness.release_count == 1


@pytest.mark.parametrize("seed", range(5))
def test_interleaved_uploads_all_finish_within_bound(harness, seed):
    generator = random.Random(seed)
    uploads = [Upload(harness, generator.randint(9, 32) * MIB) for _ in range(30)]
    while uploads:
        upload = generator.choice([upload for upload in uploads if not upload.is_paused])
        upload.receive_bytes(MIB // 2)
        assert harness.budget.used_bytes <= 1.5 * SHARE_BYTES + 32 * MIB
        if upload.claim.byte_count == upload.expected_bytes:
            upload.claim.release()
            uploads.remove(upload)
        harness.advance_clock()
    assert harness.budget.used_bytes == 0

"""Merging jobs into one inference call, and splitting its scores by job."""

from abc import ABC, abstractmethod
from time import perf_counter

import numpy as np

from ctrserve.common.errors import FeatureError
from ctrserve.features.base_scorer import Scores, fill_probabilities
from ctrserve.features.layout import Tensors
from ctrserve.features.parsed_values import ParsedValues
from ctrserve.service.codecs.base import DecodedRequest
from ctrserve.service.errors import RequestError, UnavailableError
from ctrserve.service.monitoring.logs import log_failure
from ctrserve.service.versions.loaded_version import LoadedVersion

type LaneKey = tuple[LoadedVersion, int]
"""A version and a size class. Only jobs with the same key share a batch."""


class Job(ABC):
    """The rows of one request in the batcher. It completes once, by `succeed` or `fail`."""

    __slots__ = (
        "batched_rows",
        "estimated_seconds",
        "queued_at",
        "request",
        "row_count",
        "scored_rows",
        "scores",
        "version",
        "weighted_rows",
    )
    weighted_rows: int  # its contribution to the queue's row limit
    estimated_seconds: float  # its contribution to the expected wait
    scores: Scores

    def __init__(self, version: LoadedVersion, request: DecodedRequest, queued_at: float) -> None:
        self.version, self.request, self.queued_at = version, request, queued_at
        self.row_count = len(request.parsed_values)
        self.batched_rows = self.scored_rows = 0

    @abstractmethod
    def is_pending(self) -> bool:
        """Return False if the job has completed or the client has disconnected."""

    @abstractmethod
    def succeed(self, scores: Scores) -> None: ...

    @abstractmethod
    def fail(self, error: RequestError | FeatureError) -> None: ...


class Batch:
    """Rows of one version that are scored together.

    `encode_rows` and `run_inference` never raise. The latter may run on any thread, and all other
    methods run on the event loop.
    """

    def __init__(self, lane_key: LaneKey, created_at: float) -> None:
        self.lane_key, self.version = lane_key, lane_key[0]
        self.row_count = 0
        self.estimated_seconds = self.compute_seconds = 0.0
        self.model_is_broken = False
        self.jobs: list[Job] = []
        self._chunks: list[ParsedValues] = []
        self._failed_jobs: set[Job] = set()
        self._tensors: Tensors | None = None
        self._overflowed = False
        self._inference_seconds: float | None = None
        self._created_at = created_at

    def add_job(self, job: Job, row_count: int) -> None:
        parsed_values = job.request.parsed_values
        if not job.batched_rows:
            self.version.counters.queue.observe(self._created_at - job.queued_at)
        self._chunks.append(
            parsed_values
            if row_count == job.row_count
            else parsed_values[job.batched_rows : job.batched_rows + row_count]
        )
        self.jobs.append(job)
        job.batched_rows += row_count
        self.row_count += row_count

    def encode_rows(self) -> None:
        if not self.row_count:
            return
        version, chunks, started_at = self.version, self._chunks, perf_counter()
        try:
            parsed_values = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
            self._tensors = version.scorer.encoder.resolve_values(
                parsed_values, version.counters.value_counts
            )
        except Exception as error:
            self._log_failure(error)
        self.compute_seconds = perf_counter() - started_at

    def run_inference(self) -> None:
        self._scores = np.empty(self.row_count)
        if self._tensors is None:
            self._score_jobs_separately()
            return
        scorer, started_at = self.version.scorer, perf_counter()
        try:
            self._overflowed = (
                fill_probabilities(scorer.compute_logits(self._tensors), self._scores) > 0
            )
        except Exception as error:
            self._log_failure(error)
            self._score_jobs_separately()
            return
        self._inference_seconds = perf_counter() - started_at
        self.compute_seconds += self._inference_seconds

    def _log_failure(self, error: Exception) -> None:
        log_failure("a batch failed", error, model=self.version.name, version=self.version.number)

    def _score_jobs_separately(self) -> None:
        """Isolate a failure: a custom module may raise on a value that only one request sent."""
        self.model_is_broken = self.row_count > 0 and not self.version.can_score_sample()
        offset = 0
        for job, parsed_values in zip(self.jobs, self._chunks, strict=True):
            try:
                self._scores[offset : offset + len(parsed_values)] = (
                    self.version.scorer.score_parsed_values(parsed_values)
                )
            except Exception:
                self._failed_jobs.add(job)
            offset += len(parsed_values)

    def deliver_scores(self) -> None:
        offset = 0
        for job, parsed_values in zip(self.jobs, self._chunks, strict=True):
            row_count = len(parsed_values)
            scores = self._scores[offset : offset + row_count]
            offset += row_count
            if self._failed_jobs and job in self._failed_jobs:
                job.fail(self._make_failure_error(job))
            elif self._overflowed and np.isnan(scores).any():
                job.fail(self._make_overflow_error(job, scores))
            elif row_count == job.row_count:
                job.succeed(scores)
            else:
                if not job.scored_rows:
                    job.scores = np.empty(job.row_count)
                job.scores[job.scored_rows : job.scored_rows + row_count] = scores
                job.scored_rows += row_count
                if job.scored_rows == job.row_count:
                    job.succeed(job.scores)
        if self._inference_seconds is not None:
            self._record_metrics(self._inference_seconds)  # last, to delay no response

    def _record_metrics(self, inference_seconds: float) -> None:
        counters = self.version.counters
        self.version.record_batch_time(self.row_count, self.compute_seconds)
        counters.encode.observe(self.compute_seconds - inference_seconds)
        counters.inference.observe(inference_seconds)
        counters.batch.observe(self.row_count)
        counters.score.observe_all(self._scores)
        counters.rows[0] += self.row_count

    def _make_failure_error(self, job: Job) -> RequestError | FeatureError:
        if self.model_is_broken:
            return UnavailableError("the model has stopped scoring")
        return FeatureError(job.request.input_path, "the model cannot score these values")

    def _make_overflow_error(self, job: Job, scores: Scores) -> FeatureError:
        row_index = job.scored_rows + int(np.isnan(scores).argmax())
        return self.version.scorer.make_overflow_error(
            job.request.parsed_values,
            row_index,
            job.request.input_path,
            job.request.list_context_names(self.version),
        )

"""The result of a compression search, and its text format."""

import msgspec

from ctrserve.export.compression.selection import MARGIN_STANDARD_ERRORS, AucLoss
from ctrserve.models.architecture import Architecture
from ctrserve.reporting.text_table import format_table

_MIN_SPEEDUP = 1.05  # a lower speedup could be measurement noise


class Candidate(msgspec.Struct, kw_only=True):
    description: str
    architecture: Architecture | None  # None for a factorized graph
    parameters: int
    flops_per_row: int
    ms: float
    speedup: float
    loss: AucLoss  # on the selection rows

    @property
    def is_faster(self) -> bool:
        return self.speedup >= _MIN_SPEEDUP


class HoldoutCheck(msgspec.Struct, kw_only=True):
    """The selected candidate's result on the validation rows that were held out from selection."""

    rows: int
    loss: AucLoss


class CompressionReport(msgspec.Struct, kw_only=True):
    max_auc_drop: float
    request_rows: int
    choosing_rows: int
    original: Candidate
    candidates: list[Candidate]  # in ascending order of latency
    winner: int | None = None  # an index into `candidates`
    check: HoldoutCheck | None = None
    saved: bool = False

    def format_table(self) -> str:
        header = ["model", "", "FLOPs a row", "ms", "speed", "AUC", "drop", "+/-"]
        rows = [self._format_row(self.original, "original")]
        for index, candidate in reversed(list(enumerate(self.candidates))):
            rows.append(self._format_row(candidate, "chosen" if index == self.winner else ""))
        return (
            f"Time for {self.request_rows} rows on one CPU thread; AUC on {self.choosing_rows:,}"
            f" validation rows, +/- {MARGIN_STANDARD_ERRORS} standard errors.\n\n"
            f"{format_table(header, rows, 2)}\n"
        )

    def _format_row(self, candidate: Candidate, status: str) -> list[str]:
        loss = candidate.loss
        return [
            candidate.description,
            status or self._get_status(candidate),
            f"{candidate.flops_per_row:,}",
            f"{candidate.ms:.3f}",
            f"{candidate.speedup:.1f}x",
            f"{loss.auc:.4f}",
            f"{loss.auc_drop:z.4f}",
            f"{MARGIN_STANDARD_ERRORS * loss.error:.4f}",
        ]

    def _get_status(self, candidate: Candidate) -> str:
        if not candidate.is_faster:
            return "no faster"
        if candidate.loss.auc_drop > self.max_auc_drop:
            return "over budget"
        return "fits" if candidate.loss.drop_upper_bound <= self.max_auc_drop else "may fit"

    def format_summary(self) -> str:
        if not self.candidates[0].is_faster:
            return "nothing fits: no smaller model is faster than the original, so none was saved"
        if self.winner is None or self.check is None:
            min_drop = min(
                candidate.loss.auc_drop for candidate in self.candidates if candidate.is_faster
            )
            return (
                f"nothing fits a drop in AUC of {self.max_auc_drop:g}, so nothing was saved; the"
                f" minimum drop was {min_drop:.2g}. Raise --max-auc-drop, or keep the original"
            )
        winner, loss = self.candidates[self.winner], self.check.loss
        holdout_summary = (
            f"on the {self.check.rows:,} held-out validation rows, AUC goes from"
            f" {loss.auc + loss.auc_drop:.4f} to {loss.auc:.4f}, a drop of {loss.auc_drop:z.5f}"
        )
        if self.saved:
            return f"{winner.description}, {winner.speedup:.1f} times as fast; {holdout_summary}"
        return (
            f"nothing fits, so nothing was saved: the chosen model failed its check; {holdout_summary}."
            " Provide more validation rows, or raise --max-auc-drop"
        )

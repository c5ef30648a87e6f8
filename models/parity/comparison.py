"""Comparison of a model's scores with the user's predictions."""

import numpy as np

from ctrserve.common.errors import UserError
from ctrserve.features.base_scorer import compute_probabilities
from ctrserve.features.encoder import Encoder
from ctrserve.models.parity.corrections import TOLERANCE, CorrectionSearch, LogitFunction
from ctrserve.models.parity.reference import Reference
from ctrserve.models.parity.row_conditions import describe_differing_rows

_BATCH_ROWS = 1024
_GENERAL_ADVICE = (
    "No single feature explains it. Check that the predictions are those of these weights, in eval"
    " mode, in the order of the rows and to 6 decimals; then the order of the features and, in an"
    " import, the activations."
)


def check_predictions(
    reference: Reference, encoder: Encoder, compute_logits: LogitFunction
) -> dict[str, float]:
    """Return the row count and maximum score difference, or raise if it exceeds `TOLERANCE`."""
    parsed_values, expected = reference.parsed_values, reference.expected_scores
    batches = encoder.resolve_values(parsed_values).iter_batches(_BATCH_ROWS)
    scores = np.concatenate([compute_probabilities(compute_logits(batch)) for batch in batches])
    differences = np.abs(scores - expected)
    is_different, max_index = ~(differences <= TOLERANCE), int(differences.argmax())
    if not is_different.any():
        return {"rows": len(scores), "score_difference": float(differences[max_index])}
    findings = describe_differing_rows(encoder, parsed_values, is_different)
    search = CorrectionSearch(reference, encoder, compute_logits)
    findings = findings or search.find_corrections() or search.describe_suspects()
    raise UserError(
        f"the check failed: {is_different.sum()} of {len(scores)} scores differ by more than"
        f" {TOLERANCE:g}; the maximum difference is at {reference.format_row_location(max_index)}"
        f" ({scores[max_index]:.6f}, expected {expected[max_index]:.6f}).\n"
        + "\n".join([*(findings or [_GENERAL_ADVICE]), "Nothing was saved."])
    )

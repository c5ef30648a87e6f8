"""The quality metrics against scikit-learn and against explicit enumeration of pairs."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ctrserve.common.errors import UserError
from ctrserve.data.metrics import compute_auc, compute_auc_contributions, compute_metrics

ROW_COUNT = 1000


@pytest.fixture(params=[None, 10, 1], ids=["distinct", "ties", "constant"])
def scored_rows(request):
    """Click probabilities, labels drawn from them, and scores with `param` distinct values."""
    rng = np.random.default_rng(0)
    probabilities = rng.beta(1, 3, ROW_COUNT)
    scores = (probabilities + rng.random(ROW_COUNT)) / 2
    if request.param:
        scores = (np.floor(scores * request.param) + 0.5) / request.param
    return probabilities, rng.random(ROW_COUNT) < probabilities, scores


@pytest.mark.parametrize("label_dtype", [np.bool_, np.int64, np.float32])
def test_metrics_match_scikit_learn(scored_rows, label_dtype):
    _, labels, scores = scored_rows
    auc, calibration = roc_auc_score(labels, scores), scores.mean() / labels.mean()
    expected = ROW_COUNT, auc, log_loss(labels, scores), calibration
    assert compute_metrics(labels.astype(label_dtype), scores) == pytest.approx(expected, rel=1e-12)


def test_soft_label_metrics_match_scikit_learn_with_sample_weights(scored_rows):
    soft_labels, _, scores = scored_rows
    soft_labels[:2] = 0, 1
    rows = np.repeat([1, 0], ROW_COUNT), np.tile(scores, 2)
    weights = np.concatenate([soft_labels, 1 - soft_labels])
    expected = (
        ROW_COUNT,
        roc_auc_score(*rows, sample_weight=weights),
        log_loss(*rows, sample_weight=weights),
        scores.mean() / soft_labels.mean(),
    )
    assert compute_metrics(soft_labels, scores) == pytest.approx(expected, rel=1e-12)


def test_auc_accepts_logits(scored_rows):
    _, labels, scores = scored_rows
    logits = np.log(scores / (1 - scores)).astype(np.float32)
    assert compute_auc(labels, logits) == pytest.approx(roc_auc_score(labels, logits), rel=1e-12)


def test_auc_contributions_match_pair_enumeration(scored_rows):
    _, labels, scores = scored_rows
    pair_outcomes = (np.sign(scores[labels][:, None] - scores[~labels]) + 1) / 2
    positives, negatives = compute_auc_contributions(labels, scores)
    np.testing.assert_allclose(positives, pair_outcomes.mean(1), atol=1e-12)
    np.testing.assert_allclose(negatives, pair_outcomes.mean(0), atol=1e-12)
    assert positives.mean() == pytest.approx(roc_auc_score(labels, scores), rel=1e-12)


@pytest.mark.parametrize("labels", [[1, 0], [0.75, 0.25]])
def test_log_loss_is_finite_for_wrong_scores_of_zero_and_one(labels):
    assert compute_metrics(labels, [0.0, 1.0]).logloss == pytest.approx(-labels[0] * np.log(1e-15))


@pytest.mark.parametrize(
    ("labels", "message"), [([], "has no rows"), ([0, 0], "no row is"), ([1, 1], "every row is")]
)
def test_metrics_require_both_classes(labels, message):
    with pytest.raises(UserError, match=message):
        compute_metrics(labels, [0.5] * len(labels))

"""One-hot logistic regression by scikit-learn. It shares no reading or encoding with ctrserve."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import OneHotEncoder

from ctrserve.data.metrics import QualityMetrics

_BUCKETS, _FOLDS = 16, 3
_STRENGTHS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0]  # C, the inverse of the penalty


def _read_frame(path: Path, columns: list[str] | None) -> pd.DataFrame:
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, sep="\t" if columns else ",", names=columns, dtype=str)


def _convert_to_text(
    frame: pd.DataFrame, train_rows: int, features: Mapping[str, Any]
) -> pd.DataFrame:
    """Each number becomes its quantile bucket, and a missing value a category of its own."""
    columns = {}
    for name, declared in features.items():
        column = frame[name]
        if declared["type"] == "numeric":
            numbers = column.astype(float)
            edges = np.unique(np.nanquantile(numbers[:train_rows], np.linspace(0, 1, _BUCKETS + 1)))
            column = pd.cut(numbers, [-np.inf, *edges[:-1], np.inf], labels=False)
        columns[name] = column.astype(str).fillna("")
    return pd.DataFrame(columns)


def evaluate_logistic_regression(
    train: Path, test: Path, config: Mapping[str, Any]
) -> QualityMetrics:
    """C is chosen by cross-validated AUC on `train`, and the model then fitted to all of it."""
    parts = [_read_frame(path, config.get("columns")) for path in (train, test)]
    frame, rows, features = pd.concat(parts, ignore_index=True), len(parts[0]), config["features"]
    lists = [name for name, declared in features.items() if declared["type"] == "list"]
    texts, labels = (
        _convert_to_text(frame, rows, features),
        frame[config["label"]].astype(int).to_numpy(),
    )
    encoder = make_column_transformer(
        *((CountVectorizer(token_pattern="[^,]+", binary=True), name) for name in lists),
        (OneHotEncoder(handle_unknown="ignore"), [name for name in features if name not in lists]),
    )
    search = GridSearchCV(
        LogisticRegression(solver="newton-cg"),
        {"C": _STRENGTHS},
        scoring="roc_auc",
        cv=KFold(_FOLDS, shuffle=True, random_state=0),
    )
    search.fit(encoder.fit_transform(texts[:rows]), labels[:rows])
    scores, test_labels = search.predict_proba(encoder.transform(texts[rows:]))[:, 1], labels[rows:]
    calibration = float(scores.mean() / test_labels.mean())
    return QualityMetrics(
        len(test_labels),
        roc_auc_score(test_labels, scores),
        log_loss(test_labels, scores),
        calibration,
    )

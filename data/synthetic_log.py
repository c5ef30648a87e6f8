"""A synthetic click log. Main effects are weak, and most of the signal is in feature pairs."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

LABEL = "click"
INTERACTION_PAIRS = (("country", "brand"), ("age_group", "category"), ("device", "ad_format"))

_CATEGORIES = {
    "country": "br de es fr gb in it jp kr mx pl us".split(),  # noqa: SIM905
    "age_group": ["18-24", "25-34", "35-44", "45-54", "55-64", "65+"],
    "device": ["phone", "tablet", "desktop", "tv"],
    "weekday": ["mon", "tue", "wed", "thu", "fri", "sat", "sun"],
    "brand": [f"brand-{index}" for index in range(1, 21)],
    "category": ["books", "cars", "fashion", "food", "games", "home", "sport", "travel"],
    "ad_format": ["banner", "carousel", "native", "story", "video"],
}
_CONTEXT_FEATURES = ("country", "age_group", "device", "weekday")
_TAGS = ["new", "sale", "eco", "local", "premium", "bundle"]
_MAX_TAG_COUNT = 3
_WEIGHT_SEED = 2024  # the ground-truth click model is the same in every log


def generate_demo_log(row_count: int = 40_000, seed: int = 0) -> pa.Table:
    """Sample `row_count` rows. Every `seed` samples from the same distribution."""
    weight_rng, row_rng = np.random.default_rng(_WEIGHT_SEED), np.random.default_rng(seed)
    indices = {
        name: row_rng.integers(len(values), size=row_count) for name, values in _CATEGORIES.items()
    }
    logits = np.full(row_count, -1.6)
    for name, values in _CATEGORIES.items():
        logits += weight_rng.normal(0, 0.15, len(values))[indices[name]]
    for pair in INTERACTION_PAIRS:
        left, right = (weight_rng.normal(size=(len(_CATEGORIES[name]), 2)) for name in pair)
        effects = (left - left.mean(0)) @ (right - right.mean(0)).T
        logits += 0.8 * (effects / effects.std())[indices[pair[0]], indices[pair[1]]]

    prices = row_rng.lognormal(3, 0.8, row_count).round(2)
    logits -= 0.3 * (np.log(prices) - 3)
    tag_indices = row_rng.random((row_count, len(_TAGS))).argsort(1)[:, :_MAX_TAG_COUNT]
    tag_counts = row_rng.integers(_MAX_TAG_COUNT + 1, size=row_count)
    tag_mask = np.arange(_MAX_TAG_COUNT) < tag_counts[:, None]
    tag_effects = weight_rng.normal(0, 0.3, len(_TAGS))[tag_indices]
    logits += (tag_effects * tag_mask).sum(1) / tag_counts.clip(min=1)

    tag_lists = np.array(_TAGS)[tag_indices].tolist()
    return pa.table(
        {
            LABEL: (row_rng.random(row_count) < 1 / (1 + np.exp(-logits))).astype(np.int8),
            **{name: np.array(values)[indices[name]] for name, values in _CATEGORIES.items()},
            "price": pa.array(prices, mask=row_rng.random(row_count) < 0.02),
            "tags": [
                "|".join(tags[:count]) for tags, count in zip(tag_lists, tag_counts, strict=True)
            ],
        }
    )


def write_demo_log(path: str | Path, row_count: int = 40_000, seed: int = 0) -> None:
    """Generate a log and write it to `path` as CSV."""
    pyarrow.csv.write_csv(generate_demo_log(row_count, seed), str(path))


def build_demo_config() -> dict[str, Any]:
    """Return the training config for the demo log."""
    features: dict[str, Any] = {
        name: {"type": "categorical", "context": name in _CONTEXT_FEATURES} for name in _CATEGORIES
    }
    features["price"] = {"type": "numeric", "encoding": "scalar"}
    features["tags"] = {"type": "list", "separator": "|", "max_length": _MAX_TAG_COUNT}
    return {"label": LABEL, "features": features}


def build_demo_request() -> dict[str, Any]:
    """Return the body of a request that scores two ads for one user."""
    return {
        "context": {"country": "de", "age_group": "25-34", "device": "phone", "weekday": "fri"},
        "rows": [
            {
                "brand": "brand-3",
                "category": "games",
                "ad_format": "video",
                "price": 19.9,
                "tags": ["sale"],
            },
            {
                "brand": "brand-8",
                "category": "travel",
                "ad_format": "banner",
                "price": None,
                "tags": [],
            },
        ],
    }

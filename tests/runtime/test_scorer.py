"""`Scorer`, and the runs and bundles that released versions stored."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ctrserve import FeatureError, Scorer, UserError
from ctrserve.models.run import Run
from ctrserve.runtime.store.bundle import read_manifest, write_manifest
from tests.support.ads import convert_to_columns, make_ad_rows, split_context

FORMAT_1 = Path(__file__).parents[1] / "format-1"


@pytest.mark.parametrize(
    ("load", "name", "tolerance"),
    [(Run.load, "run", 1e-6), (Scorer, "fp32", 1e-5), (Scorer, "int8", 2e-3)],
)
def test_format_1_artifacts_reproduce_stored_scores(load, name, tolerance):
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    scores = load(FORMAT_1 / name).score(expected["rows"])
    np.testing.assert_allclose(scores, expected[name], rtol=0, atol=tolerance)


def test_scorer_accepts_rows_columns_and_context(ads_store, ads_run):
    scorer = Scorer(ads_store / "ads", ignore=["trace"])
    context, item_rows = split_context(make_ad_rows(5000))
    expected = ads_run.score([row | context for row in item_rows])
    for data in (item_rows, convert_to_columns(item_rows) | {"trace": None}):
        np.testing.assert_allclose(scorer.score(data, context=context), expected, atol=1e-5)
    assert scorer.score([]).shape == (0,)
    with pytest.raises(FeatureError, match=r"rows\[4999\]\.price: this number is so large"):
        scorer.score([*item_rows[1:], item_rows[0] | {"price": 1e25}], context)
    with pytest.raises(FeatureError, match=r'context\.usr: .* did you mean "user"'):
        scorer.score(item_rows, {"usr": 1})
    with pytest.raises(FeatureError, match=r"rows\[0\]\.price: inf is too large"):
        scorer.score([item_rows[0] | {"price": float("inf")}], context)


def test_scorer_is_thread_safe(ads_store):
    scorer = Scorer(ads_store / "ads")
    requests = [make_ad_rows(1 + index, index) for index in range(100)]
    with ThreadPoolExecutor(8) as pool:
        concurrent_scores = [scores.tolist() for scores in pool.map(scorer.score, requests)]
    assert concurrent_scores == [scorer.score(rows).tolist() for rows in requests]


def test_loaded_scorer_survives_truncated_files(ads_store, tmp_path):
    bundle = shutil.copytree(ads_store / "ads" / "1", tmp_path / "bundle")
    scorer, rows = Scorer(bundle), make_ad_rows(50)
    expected_scores = scorer.score(rows)
    for path in bundle.iterdir():
        os.truncate(path, 0)
    assert scorer.score(rows).tolist() == expected_scores.tolist()
    with pytest.raises(UserError, match="damaged"):
        Scorer(bundle)


def test_scorer_rejects_bundle_with_mismatched_sample_scores(ads_store, tmp_path):
    bundle = shutil.copytree(ads_store / "ads" / "1", tmp_path / "bundle")
    sample = json.loads((bundle / "sample.json").read_text())
    sample["logits"][-1] += 1e-3
    (bundle / "sample.json").write_text(json.dumps(sample))
    write_manifest(bundle, read_manifest(bundle))
    with pytest.raises(UserError, match="cannot be trusted"):
        Scorer(bundle)

"""End-to-end tests on real click logs, from training to scoring over HTTP."""

import csv
import gzip
import tomllib

import numpy as np
import pyarrow.parquet as pq
import pytest

from ctrserve import export_run, train
from ctrserve.data.metrics import compute_auc
from tests.support.ads import convert_to_columns, split_context
from tests.support.manual import CHECKOUT
from tests.support.servers import Server


def read_example_config(name):
    config = tomllib.loads((CHECKOUT / "examples" / f"{name}.toml").read_text())
    return config | {"training": config.get("training", {}) | {"epochs": 1}}


def load_kuairand(data_directory, _output_directory):
    rows = pq.read_table(data_directory / "kuairand" / "valid.parquet").to_pylist()
    return data_directory / "kuairand" / "train.parquet", rows


def load_criteo(data_directory, output_directory):
    lines = (
        gzip.decompress((data_directory / "criteo" / "sample.tsv.gz").read_bytes())
        .decode()
        .splitlines()
    )
    (output_directory / "train.tsv").write_text("\n".join(lines[:-4000]))
    column_names = read_example_config("criteo")["columns"]
    return output_directory / "train.tsv", list(
        csv.DictReader(lines[-4000:], column_names, delimiter="\t")
    )


@pytest.mark.parametrize(
    ("name", "load_dataset"), [("kuairand", load_kuairand), ("criteo", load_criteo)]
)
def test_http_scores_match_pytorch_on_validation_rows(name, load_dataset, shared, tmp_path):
    config = read_example_config(name)
    training_file, rows = load_dataset(shared / "data", tmp_path)
    run = train(training_file, tmp_path / "run", config=config)
    export_run(tmp_path / "run", tmp_path / "store" / "real")
    expected = run.score(rows)
    assert compute_auc([int(row[config["label"]]) for row in rows], expected) > 0.68

    def assert_scores_close(scores, expected_scores):
        np.testing.assert_allclose(scores, expected_scores, rtol=0, atol=1e-5)

    with Server(tmp_path / "store") as server:
        assert_scores_close(server.fetch_scores("real", {"rows": rows}), expected)
        assert_scores_close(
            server.fetch_scores("real", {"columns": convert_to_columns(rows)}), expected
        )
        assert_scores_close(
            [server.fetch_scores("real", {"rows": [row]})[0] for row in rows[::50]], expected[::50]
        )
        features = run.encoder.schema.features
        column_names = [feature.column for feature in features if feature.context] or [
            feature.column for feature in features[::2]
        ]
        for start in range(0, len(rows), 200):
            context, item_rows = split_context(rows[start : start + 200], column_names)
            scores = server.fetch_scores("real", {"context": context, "rows": item_rows})
            assert_scores_close(scores, run.score([row | context for row in item_rows]))

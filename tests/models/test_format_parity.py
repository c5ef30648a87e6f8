"""A model trained from any file format gives the same scores through every input format."""

import json
import random
import unicodedata
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

import ctrserve
from ctrserve.data.batch_scoring import score_file
from ctrserve.features.encoder import UNKNOWN_COUNTS
from ctrserve.models.run import Run
from tests.support.servers import Server

ROW_COUNT = 120
CONFIG = {
    "label": "click",
    "model": {"kind": "lr"},
    "training": {"epochs": 1, "min_count": 1, "batch_size": 32, "refit": True},
}


def draw_time(rng):
    return datetime(2026, 1, 1) + timedelta(seconds=rng.randrange(10**7))


def draw_text(rng):
    text = " ".join(rng.choices(["Élm", "Zoë", "東京", "서울", "ệ", "a1"], k=rng.randint(1, 2)))
    return unicodedata.normalize(rng.choice(["NFC", "NFD"]), text)


def draw_typed_columns(rng):
    """Return each column's Arrow type, and a function that draws one value."""
    scale, unit = rng.choice([1, 2, 9]), rng.choice(["s", "ms", "us", "ns"])
    zone = rng.choice(["UTC", "Asia/Kolkata", "America/New_York"])
    return {
        "text": (pa.string(), lambda: draw_text(rng)),
        "enum": (pa.dictionary(pa.int32(), pa.string()), lambda: draw_text(rng)),
        "integer": (rng.choice([pa.int16(), pa.int64()]), lambda: rng.randint(-999, 999)),
        "flag": (pa.bool_(), lambda: rng.random() < 0.5),
        "decimal": (pa.decimal128(18, scale), lambda: Decimal(rng.randrange(60)) / 2),
        "float32": (pa.float32(), lambda: rng.random() * 10 ** rng.randint(-1, 3)),
        "float64": (pa.float64(), lambda: rng.randint(1, 99) / 10 ** rng.randint(0, 8)),
        "date": (pa.date32(), lambda: date(1960, 1, 1) + timedelta(rng.randrange(30_000))),
        "naive": (pa.timestamp(unit), lambda: draw_time(rng)),
        "zoned": (pa.timestamp(unit, zone), lambda: draw_time(rng).replace(tzinfo=UTC)),
        "clock": (pa.time64("us"), lambda: draw_time(rng).time()),
    }


def draw_table(seed):
    """Return a table in which each type is a category and some are list items or numbers."""
    rng = random.Random(seed)
    columns, features = {"click": [rng.randint(0, 1) for _ in range(ROW_COUNT)]}, {}
    for name, (data_type, draw_value) in draw_typed_columns(rng).items():
        values = [draw_value() for _ in range(8)]
        columns[name] = pa.array(rng.choices([*values, None], k=ROW_COUNT), data_type)
        features[name] = {"type": "categorical"}
        if name in ("decimal", "float32", "naive", "date"):
            columns[f"{name}_number"] = columns[name]
            features[f"{name}_number"] = {"type": "numeric"}
        if name in ("text", "integer", "decimal", "float32", "date", "naive"):
            lists = [rng.choices(values, k=rng.randrange(4)) for _ in range(ROW_COUNT - 1)]
            columns[f"{name}_list"] = pa.array([*lists, None], pa.list_(data_type))
            features[f"{name}_list"] = {"type": "list", "separator": "|"}
    return pa.table(columns), features


def join_lists(table):
    """Convert each list column to delimited text, since CSV has no lists."""
    columns = [
        pc.binary_join(column.cast(pa.list_(pa.string())), "|")
        if pa.types.is_list(column.type)
        else column
        for column in table.columns
    ]
    return pa.table(columns, names=table.column_names)


def write_files(table, directory):
    flat_table = join_lists(table)
    pq.write_table(table, directory / "arrow.parquet")
    pyarrow.csv.write_csv(flat_table, directory / "arrow.csv")
    frame, flat_frame = table.to_pandas(), flat_table.to_pandas()
    frame.to_parquet(directory / "pandas.parquet")
    flat_frame.to_csv(directory / "pandas.csv", index=False)
    frame.to_json(directory / "pandas-iso.jsonl", orient="records", lines=True, date_format="iso")
    with pytest.warns(DeprecationWarning, match="epoch"):
        frame.to_json(directory / "pandas-epoch.jsonl", orient="records", lines=True)
    pl.from_arrow(table).write_parquet(directory / "polars.parquet")
    pl.from_arrow(flat_table).write_csv(directory / "polars.csv")
    pl.from_arrow(table).write_ndjson(directory / "polars.jsonl")
    lines = (json.dumps(row, default=str) + "\n" for row in table.to_pylist())
    (directory / "python.jsonl").write_text("".join(lines))
    return sorted(directory.iterdir())


def score_path(scorer, path):
    return np.concatenate([scores for scores, _ in score_file(scorer, path)])


@pytest.mark.parametrize("seed", range(10))
def test_files_and_dataframes_give_same_scores(seed, tmp_path):
    table, features = draw_table(seed)
    paths = write_files(table, tmp_path)
    ctrserve.train(paths[seed], tmp_path / "run", config=CONFIG | {"features": features})
    run = Run.load(tmp_path / "run")
    expected = run.score(table)
    assert len(set(expected)) == ROW_COUNT
    counters = run.encoder.make_counters()
    run.encoder.resolve_values(run.encoder.parser.parse_features(table), counters)
    assert not counters[UNKNOWN_COUNTS].any()
    for path in paths:
        np.testing.assert_array_equal(score_path(run, path), expected, path.name)
    frame, polars_frame = table.to_pandas(), pl.from_arrow(table)
    inputs = {
        "rows": table.to_pylist(),
        "columns": table.to_pydict(),
        "pandas": frame,
        "pandas with Arrow types": table.to_pandas(types_mapper=pd.ArrowDtype),
        "pandas records": frame.to_dict("records"),
        "NumPy": {name: values.to_numpy() for name, values in frame.items()},
        "Polars": polars_frame,
        "Polars series": polars_frame.to_dict(),
        "Polars rows": polars_frame.to_dicts(),
    }
    for name, data in inputs.items():
        np.testing.assert_array_equal(run.score(data), expected, name)


@pytest.fixture(scope="module")
def served_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parity")
    table, features = draw_table(seed=10)
    features["decimal_number"] |= {"default": 0}
    features["integer"] |= {"optional": False}
    pq.write_table(table, directory / "log.parquet")
    config = CONFIG | {"features": features}
    run = ctrserve.train(directory / "log.parquet", directory / "run", config=config)
    ctrserve.export_run(run, directory / "store" / "ads")
    with Server(directory / "store") as server:
        yield server, run, table


def fetch_scores_by_protocol(server, table):
    """Return the scores of `table` through each HTTP input format."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    json_type, arrow_type = "application/json", "application/vnd.apache.arrow.stream"
    bodies = {
        "rows": (json.dumps({"rows": table.to_pylist()}, default=str), json_type),
        "columns": (json.dumps({"columns": table.to_pydict()}, default=str), json_type),
        "Polars rows": (f'{{"rows": {pl.from_arrow(table).write_json()}}}', json_type),
        "Arrow": (sink.getvalue().to_pybytes(), arrow_type),
    }
    scores = {
        name: server.client.post(
            "/v1/models/ads/score", content=body, headers={"content-type": content_type}
        )
        .raise_for_status()
        .json()["scores"]
        for name, (body, content_type) in bodies.items()
    }
    arrays = {
        name: column.to_numpy()
        if pa.types.is_floating(column.type)
        else column.cast(pa.string()).fill_null("").to_numpy()
        for name, column in zip(table.column_names, join_lists(table).columns, strict=True)
    }
    with closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}")) as client:
        for binary in (True, False):
            tensors = [
                triton.InferInput(
                    name, [len(array)], np_to_triton_dtype(array.dtype)
                ).set_data_from_numpy(array, binary_data=binary)
                for name, array in arrays.items()
            ]
            scores[f"/v2 binary={binary}"] = client.infer("ads", tensors).as_numpy("scores")
    return scores


def test_http_formats_give_same_scores(served_model):
    server, run, table = served_model
    for name, scores in fetch_scores_by_protocol(server, table).items():
        np.testing.assert_allclose(scores, run.score(table), atol=1e-6, err_msg=name)


def test_absent_column_takes_default_in_every_format(served_model, tmp_path):
    server, run, table = served_model
    table = table.drop_columns("decimal_number")
    expected = run.score(table, {"decimal_number": 0})
    assert np.abs(expected - run.score(table, {"decimal_number": None})).min() > 1e-5
    scores_by_format = fetch_scores_by_protocol(server, table)
    scores_by_format |= {path.name: score_path(run, path) for path in write_files(table, tmp_path)}
    for name, scores in scores_by_format.items():
        np.testing.assert_allclose(scores, expected, atol=1e-6, err_msg=name)


def test_required_feature_is_rejected_if_absent_though_training_saw_it_missing(served_model):
    server, _, table = served_model
    assert table["integer"].null_count
    response = server.post("ads", {"rows": [{"text": "a"}]})
    assert response.status_code == 422
    assert "integer: this feature is required" in response.json()["error"]


def test_metadata_and_openapi_document_describe_absent_keys(served_model):
    server, _, _ = served_model
    features = {f["name"]: f for f in server.client.get("/v1/models/ads").json()["features"]}
    assert (features["integer"]["optional"], features["text"]["optional"]) == (False, True)
    assert (features["decimal_number"]["default"], features["date"]["parse_as"]) == (0, "time")
    schemas = server.client.get("/openapi.json").json()["components"]["schemas"]
    properties = schemas["ads-Row"]["properties"]
    assert properties["decimal_number"]["default"] == 0
    assert "Required" in properties["integer"]["description"]
    assert server.post("ads", schemas["ads-Request"]["examples"][0]).status_code == 200


def test_required_feature_breaks_compatibility_with_live_version(tmp_path):
    rows = [{"clicks": n % 3 or None, "ad": n % 5, "click": n % 2} for n in range(60)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log.parquet")

    def export_version(name, **options):
        features = {"ad": {"type": "categorical"}, "clicks": {"type": "numeric", **options}}
        config = CONFIG | {"features": features}
        run = ctrserve.train(tmp_path / "log.parquet", tmp_path / name, config=config)
        ctrserve.export_run(run, tmp_path / "store" / "ads")

    export_version("first", default=0)
    with pytest.raises(ctrserve.UserError, match='requires the optional feature "clicks"'):
        export_version("required", optional=False)
    with pytest.raises(ctrserve.UserError, match='"clicks" loses its default'):
        export_version("no-default")

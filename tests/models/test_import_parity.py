"""Imported models match the reference implementations for every supported option."""

import json
import math
import random
import tomllib

import numpy as np
import pytest
import tomli_w
import torch

import ctrserve
from ctrserve.models.importers import buckets
from ctrserve.models.importers.categories import Categories
from ctrserve.models.importers.checkpoint import Checkpoint
from ctrserve.models.importers.fields import read_scaling
from ctrserve.models.importers.safe_pickle import read_pickle
from ctrserve.models.run import Run
from tests.support import foreign_models
from tests.support.foreign_models import SCALER_MODULE, make_stub_instance, write_pickle

CASES = [
    ("deepctr", {"cross": "vector", "depth": 3, "activation": "sigmoid", "pooling": "sum"}),
    ("deepctr", {"dims": (2, 5, 3), "norm": True, "activation": "prelu", "pooling": "max"}),
    ("deepctr", {"cross": "mix", "dims": (4, 1, 2), "linear_features": ("age", "price")}),
    ("deepctr", {"depth": 0, "activation": "linear"}),
    ("deepctr", {"cross": None, "cin": (4, 6, 3), "split_half": True, "activation": "prelu"}),
    ("deepctr", {"cross": None, "cin": (3, 2), "hidden": ()}),
    ("rechub", {"cross": "vector", "activation": "dice"}),
    ("rechub", {"structure": "stacked", "activation": "leakyrelu", "mask": "none"}),
    ("rechub", {"structure": "crossnet_only"}),
    ("rechub", {"cross": "mix", "activation": "softmax"}),
    ("fuxictr", {"model": "DCN", "padding": "pre", "net_dropout": 0.1, "pretrained": "sum"}),
    ("fuxictr", {"model_structure": "stacked_parallel", "dnn_activations": ["Dice", "PReLU"]}),
    (
        "fuxictr",
        {"model_structure": "stacked", "dnn_activations": [None, "sigmoid"], "batch_norm": True},
    ),
    ("fuxictr", {"model_structure": "crossnet_only", "use_low_rank_mixture": True}),
    ("fuxictr", {"num_cross_layers": 0, "pretrained": "concat"}),
    ("fuxictr", {"model": "xDeepFM", "cin_hidden_units": [4, 3, 2]}),
    (
        "fuxictr",
        {"model": "xDeepFM", "cin_hidden_units": [2], "dnn_hidden_units": [], "pooling": "Sum"},
    ),
]


def assert_reference_scores(scorer, rows, expected):
    scores = scorer.score([json.loads(line) for line in rows.read_text().splitlines()])
    np.testing.assert_allclose(scores, np.loadtxt(expected, skiprows=1), atol=1e-6)


@pytest.mark.parametrize(("library", "options"), CASES, ids=map(str, CASES))
def test_saved_run_matches_reference_scores(tmp_path, library, options):
    rows, expected = foreign_models.MODEL_WRITERS[library](tmp_path, **options)
    ctrserve.import_checkpoint(library, tmp_path, tmp_path / "run", check=False)
    run = Run.load(tmp_path / "run")
    assert_reference_scores(run, rows, expected)
    counters = run.encoder.make_counters()
    run.encoder.resolve_values(run.encoder.parser.parse_features(run.sample), counters)
    assert not counters[0].any(), "synthetic rows use known categories"


@pytest.mark.parametrize(
    ("library", "options"),
    [
        ("deepctr", {"cross": None, "cin": (4, 3), "split_half": True, "activation": "prelu"}),
        (
            "fuxictr",
            {"model": "xDeepFM", "cin_hidden_units": [2], "dnn_activations": ["dice", None]},
        ),
    ],
)
def test_export_accepts_run_with_synthetic_sample(tmp_path, library, options):
    rows, expected = foreign_models.MODEL_WRITERS[library](tmp_path, **options)
    ctrserve.import_checkpoint(library, tmp_path, tmp_path / "run", check=False)
    bundle = ctrserve.export_run(tmp_path / "run", tmp_path / "store/model")
    assert_reference_scores(ctrserve.Scorer(bundle), rows, expected)


def import_with_groups(directory, *groups, **settings):
    """Import the torch-rechub model with `groups` replacing the "item" and "city" feature groups."""
    config = tomllib.loads((directory / "import.toml").read_text())
    config["features"][2:] = groups or config["features"][2:]
    (directory / "import.toml").write_text(tomli_w.dumps(config | settings))
    return ctrserve.import_checkpoint("rechub", directory, directory / "run", check=False)


def get_embedding(run, name, **values):
    row = {column.name: values.get(column.name) for column in run.encoder.parser.columns}
    ids = run.encoder.encode_features([row]).ids[0]
    return run.network.embedding.table[ids[run.encoder.layout.id_slots[name].start]].detach()


def make_feature_group(name, **settings):
    return {"type": "categorical", "names": [name], "vocabulary": "ids", "unknown": 0} | settings


@pytest.mark.parametrize(
    ("unknown", "expected"),
    [
        ("mean", lambda table: table[1:].mean(0)),
        ("zeros", lambda table: table[0] * 0),
        ("missing", lambda table: table[2]),
        (0, lambda table: table[0]),
    ],
)
def test_unknown_category_uses_configured_embedding(tmp_path, unknown, expected):
    foreign_models.write_rechub_model(tmp_path)
    city = make_feature_group(
        "city", vocabulary=["x", "n/a", "y"], first_id=1, fill="n/a", unknown=unknown
    )
    run = import_with_groups(tmp_path, make_feature_group("item"), city)
    table = torch.load(tmp_path / "model.pth")["embedding.embed_dict.city.weight"]
    torch.testing.assert_close(get_embedding(run, "city", city="new"), expected(table))
    torch.testing.assert_close(get_embedding(run, "city", city="y"), table[3])
    torch.testing.assert_close(get_embedding(run, "city", city=None), table[2])


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_checkpoint_names_omit_compile_wrappers(tmp_path, prefix):
    torch.save({f"{prefix}mlp._orig_mod.module.weight": torch.ones(2)}, tmp_path / "model.pth")
    assert "mlp.module.weight" in Checkpoint(tmp_path / "model.pth")


def test_column_feeds_numeric_feature_and_category_with_shared_table(tmp_path):
    foreign_models.write_rechub_model(tmp_path)
    state_dict = torch.load(tmp_path / "model.pth")
    del state_dict["embedding.embed_dict.city.weight"]
    torch.save(
        {"epoch": 3, "model": {f"module.{k}": v for k, v in state_dict.items()}},
        tmp_path / "model.pth",
    )
    (tmp_path / "ages.json").write_text('{"18": 3, "25.5": 1}')
    age = make_feature_group("age_id", columns=["age"], vocabulary="ages.json", table="item")
    run = import_with_groups(
        tmp_path, make_feature_group("item"), age, context=["age"], optional=["item"]
    )
    table = state_dict["embedding.embed_dict.item.weight"]
    for value, row in [(18, 3), ("25.5", 1), (18.5, 0), (-1, 0), (None, 0)]:
        torch.testing.assert_close(get_embedding(run, "age_id", age=value), table[row])
    assert {f.name for f in run.encoder.schema.features if f.context} == {"age", "age_id"}
    assert len(run.score([{"tags": [], "price": 1}], context={"age": 18})) == 1


def test_import_selects_ordinal_encoder_columns_by_name(tmp_path):
    rows, expected = foreign_models.write_rechub_model(tmp_path)
    encoder = make_stub_instance(
        "sklearn.preprocessing._encoders.OrdinalEncoder",
        categories_=[
            np.array(["-1", *foreign_models.CITIES], object),
            np.array(foreign_models.ITEMS),
        ],
        feature_names_in_=np.array(["city", "item"], object),
        dtype=np.int64,
    )
    write_pickle(encoder, tmp_path / "ordinal.pkl")
    run = import_with_groups(
        tmp_path, make_feature_group("", names=["item", "city"], vocabulary="ordinal.pkl", fill=-1)
    )
    assert_reference_scores(run, rows, expected)


def compute_rechub_bucket(value):
    return int(math.log(int(value)) ** 2) if int(value) > 2 else int(value) - 2


def compute_age_group(age):
    return 1 + sum(age > edge for edge in range(10, 70, 10)) if 1 <= age <= 95 else 0


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        (buckets.FUXICTR_LOG_SQUARE, lambda v: int(math.log(v) ** 2) if v > 2 else int(v)),
        (buckets.RECHUB_LOG_SQUARE, compute_rechub_bucket),
        (buckets.FUXICTR_AGE_GROUPS, compute_age_group),
        (
            buckets.make_digitize_rule([0, 2.5, 10], right=False),
            lambda v: np.digitize(v, [0, 2.5, 10]),
        ),
        (
            buckets.make_digitize_rule([0, 2.5, 10], right=True),
            lambda v: np.digitize(v, [0, 2.5, 10], True),
        ),
    ],
)
def test_boundaries_match_bucket_rule_exactly(rule, reference):
    rng = random.Random(0)
    thresholds = [math.exp(math.sqrt(bucket)) for bucket in range(1, 400)]
    probes = [
        threshold + n * math.ulp(threshold) for threshold in thresholds[::7] for n in range(-40, 40)
    ]
    for point in [*map(math.ceil, thresholds), *(n / 2 for n in range(-30, 200))]:
        probes += [math.nextafter(point, -math.inf), point, math.nextafter(point, math.inf)]
    for _ in range(5):
        known_buckets = [bucket for bucket in range(-12, 400) if rng.random() < 0.6]
        rows = {bucket: row for row, bucket in enumerate(known_buckets, 1)}
        boundaries, table = buckets.tabulate_rule(
            rule, Categories("n", known_buckets, [*rows.values()], 0, None)
        )
        actual_rows = np.array(table)[np.searchsorted(boundaries, probes, side="right")]
        assert actual_rows.tolist() == [rows.get(reference(probe), 0) for probe in probes]


@pytest.mark.parametrize(
    ("scaler_type", "state", "expected"),
    [
        ("MinMax", {"min_": [0, -2], "scale_": [1, 0.5], "feature_range": (-1, 1)}, 3),
        (
            "MinMax",
            {"min_": [0, -2], "scale_": [1, 0.5], "feature_range": (-1, 1), "clip": True},
            1,
        ),
        ("Standard", {"mean_": [0, 2], "scale_": [1, 4], "with_mean": False}, 2.5),
        ("Standard", {"mean_": [0, 2], "scale_": None, "with_std": False}, 8),
        ("Robust", {"center_": [0, 2], "scale_": [1, 4]}, 2),
        ("MaxAbs", {"scale_": [1, 5]}, 2),
    ],
)
def test_scaling_matches_scikit_learn(tmp_path, scaler_type, state, expected):
    write_pickle(
        make_stub_instance(f"{SCALER_MODULE}.{scaler_type}Scaler", **state), tmp_path / "scaler.pkl"
    )
    shift, scale, clip = read_scaling(read_pickle(tmp_path / "scaler.pkl"), 1)
    assert np.clip((10 - shift) / scale, *(clip or (-99, 99))) == expected


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_read_pickle_decodes_arrays_and_scalars_in_every_protocol(tmp_path, protocol):
    arrays = [
        np.array(["é", "", "bc"]),
        np.array([2**53 + 1]),
        np.array([1, 2], ">i2"),
        np.array([]),
    ]
    arrays += [np.array([None, "x"], object), np.array([True]), np.array([0.5], np.float32)]
    write_pickle(
        [arrays, {np.str_("a"): np.int32(1), np.str_(""): np.float64(2)}], tmp_path / "p", protocol
    )
    assert read_pickle(tmp_path / "p") == [[a.tolist() for a in arrays], {"a": 1, "": 2.0}]

"""A small model with every type of feature and random weights, and raw rows for it."""

import random

import torch

from ctrserve.features.encoder import Encoder
from ctrserve.features.schema import Buckets, Categorical, CategoryList, Numeric, Schema
from ctrserve.features.vocabulary import Vocabulary, compute_category_keys
from ctrserve.models.architecture import Architecture
from ctrserve.models.network import Network
from ctrserve.models.run import Run

FEATURES = (
    Categorical(name="user", size=52, context=True),
    Categorical(name="ad", size=102, hashed=True),
    Numeric(name="price", shift=10, scale=5),
    CategoryList(name="interests", size=7, max_length=2, pooling="max", context=True),
    Numeric(name="age", encoding="embedding", log=True, context=True, optional=True),
    Categorical(name="slot", size=6, optional=True),
    CategoryList(name="tags", size=7, max_length=3),
    Buckets(name="price_band", source="price", size=5, boundaries=(5.0, 15.0), rows=(2, 3, 4)),
)
CONTEXT = ("user", "interests", "age")
_LIST_ITEMS = ["a", "b", "c", "d", "e"]
_CATEGORIES = {"user": list(range(50)), "interests": _LIST_ITEMS, "tags": _LIST_ITEMS}
_SMALL_ARCHITECTURE = {
    "embedding_dim": 4,
    "rank": 3,
    "experts": 2,
    "hidden": (16, 8),
    "stacked_hidden": (8,),
    "cross_layers": 3,
    "batch_norm": True,
    "dropout": 0.2,
}


def make_ad_rows(row_count, seed=0, features=FEATURES):
    rng = random.Random(seed)
    rows = [
        {
            "user": rng.randrange(55),
            "ad": f"ad-{rng.randrange(1000)}",
            "price": rng.choice([None, *(round(rng.uniform(0, 20), 2) for _ in range(9))]),
            "interests": rng.sample(_LIST_ITEMS, rng.randrange(4)),
            "age": rng.randrange(90),
            "slot": rng.choice(["top", "side", "feed", None]),
            "tags": rng.sample([*_LIST_ITEMS, "new"], rng.randrange(5)),
        }
        for _ in range(row_count)
    ]
    return [{f.column: row.get(f.column, "top") for f in features} for row in rows]


def split_context(rows, names=CONTEXT):
    """Return the first row's context features, and all rows without their context features."""
    candidate_rows = [
        {name: value for name, value in row.items() if name not in names} for row in rows
    ]
    return {name: rows[0][name] for name in names}, candidate_rows


def convert_to_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def make_ad_encoder(features=FEATURES):
    schema = Schema(features=tuple(features), label="click", ignored=("click", "request_id"))
    categories = {f.name: _CATEGORIES.get(f.name, ["top", "side", "feed"]) for f in features}
    keys_and_rows = {
        name: (compute_category_keys(values), range(2, 2 + len(values)))
        for name, values in categories.items()
    }
    return Encoder(schema, Vocabulary.build(schema, keys_and_rows))


def make_ad_run(seed=0, features=FEATURES, sample_rows=80, **architecture):
    encoder = make_ad_encoder(features)
    torch.manual_seed(seed)
    network = Network(
        encoder.layout, Architecture(**_SMALL_ARCHITECTURE | {"cin": (6, 4)} | architecture)
    )
    for name, weights in network.state_dict().items():
        if name.endswith("table"):
            weights[1:].normal_(std=0.4)
        elif name.endswith(("running_var", "norm.weight")):
            weights.uniform_(0.5, 1.5)
        elif weights.is_floating_point() and not weights.any():
            weights.normal_(std=0.2)
    return Run(encoder, network, make_ad_rows(sample_rows, seed, features))

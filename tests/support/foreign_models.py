"""Small models in the FuxiCTR, DeepCTR-Torch and torch-rechub formats, with reference implementations.

A reference implementation scores one row at a time in float64, and initializes each tensor randomly
on first access.
"""

import json
import math
import pickle
import random
import sys
import types
from unittest import mock

import numpy as np
import tomli_w
import torch
import yaml

CITIES, ITEMS, TAGS = ["Oslo", "Lima", "Pune"], [3, 5, 8, 13], ["a", "b", "c", "d"]
SCALER_MODULE = "sklearn.preprocessing._data"
_STUB_CLASSES = {}


def make_stub_instance(qualified_name, **state):
    """Return an object that pickles as an instance of `qualified_name`, which is not installed."""
    module, _, name = qualified_name.rpartition(".")
    members = {"__module__": module, "transform": transform}
    stub = _STUB_CLASSES.setdefault(qualified_name, type(name, (), members))()
    stub.__dict__.update(state)
    return stub


def transform(self):
    """Stub the scaler method that FuxiCTR pickles. Its name is stored in the pickle."""


def write_pickle(value, path, protocol=4):
    modules = {}
    for qualified_name, stub_class in _STUB_CLASSES.items():
        *module_path, name = qualified_name.split(".")
        for end in range(1, len(module_path) + 1):
            module = modules.setdefault(".".join(module_path[:end]), types.ModuleType("stub"))
        setattr(module, name, stub_class)
    with mock.patch.dict(sys.modules, modules):
        path.write_bytes(pickle.dumps(value, protocol))


def make_label_encoder(classes, dtype=None):
    return make_stub_instance(
        "sklearn.preprocessing._label.LabelEncoder", classes_=np.array(classes, dtype)
    )


def make_rows(*, include_unknown):
    rng = random.Random(1)
    return [
        {
            "city": rng.choice([*CITIES, None, *["Rome"] * include_unknown]),
            "item": rng.choice(ITEMS + [21] * include_unknown),
            "tags": rng.choices(TAGS + ["z"] * include_unknown, k=rng.randrange(6)),
            "price": rng.choice([None, -2.5, -1, 0.5, 2, 2.5, 3, 4.2, 5, 9.9, 30]),
            "age": rng.randrange(5),
        }
        for _ in range(40)
    ]


class LazyStateDict(dict):
    def __call__(self, name, *shape, zero_first_row=False):
        if name not in self:
            values = np.random.default_rng(len(self)).normal(0, 0.4, shape)
            values = np.abs(values) + 0.5 if name.endswith("running_var") else values
            values[: int(zero_first_row)] = 0
            self[name] = torch.tensor(values, dtype=torch.float32)
        return self[name].double().numpy()

    def apply_linear(self, prefix, x, output_width):
        return self(f"{prefix}.weight", output_width, len(x)) @ x + self(
            f"{prefix}.bias", output_width
        )

    def standardize_input(self, prefix, x, epsilon):
        mean, variance = (
            self(f"{prefix}.running_mean", len(x)),
            self(f"{prefix}.running_var", len(x)),
        )
        return (x - mean) / np.sqrt(variance + epsilon)

    def apply_batch_norm(self, prefix, x):
        self[f"{prefix}.num_batches_tracked"] = torch.tensor(7)
        return self.standardize_input(prefix, x, 1e-5) * self(f"{prefix}.weight", len(x)) + self(
            f"{prefix}.bias", len(x)
        )

    def apply_activation(self, name, prefix, x, *, per_unit=False):
        match (name or "linear").lower():
            case "relu":
                return np.maximum(x, 0)
            case "leakyrelu":
                return np.where(x > 0, x, 0.01 * x)
            case "prelu":
                return np.where(x > 0, x, self(f"{prefix}.weight", len(x) if per_unit else 1) * x)
            case "sigmoid":
                return apply_sigmoid(x)
            case "softmax":
                return apply_softmax(x)
            case "dice" if per_unit:
                p = apply_sigmoid(self.standardize_input(f"{prefix}.bn", x, 1e-9))
                return p * x + self(f"{prefix}.alpha", len(x)) * (1 - p) * x
            case "dice":
                p = apply_sigmoid((x - x.mean()) / np.sqrt(((x - x.mean()) ** 2 + 1e-3).sum()))
                return p * x + self(f"{prefix}.alpha", 1) * (1 - p) * x
            case "linear":
                return x

    def apply_mix_layer(self, x0, x, U, V, C, b):
        gates = apply_softmax(
            [self(f"crossnet.gating.{k}.weight", 1, len(x))[0] @ x for k in range(len(U))]
        )
        experts = [
            x0 * (U[k] @ np.tanh(C[k] @ np.tanh(V[k].T @ x)) + b[:, 0]) for k in range(len(U))
        ]
        return x + sum(gate * expert for gate, expert in zip(gates, experts, strict=True))

    def apply_indexed_mix_layer(self, x0, x, depth, letters):
        shapes = [(3, len(x), 2), (3, len(x), 2), (3, 2, 2)]
        factors = [
            self(f"crossnet.{letter}_list.{depth}", *shape)
            for letter, shape in zip(letters, shapes, strict=True)
        ]
        return self.apply_mix_layer(x0, x, *factors, self(f"crossnet.bias.{depth}", len(x), 1))

    def apply_cin_layer(self, prefix, outer, inner, size):
        hadamard_products = np.array([a * b for a in outer for b in inner])
        weight = self(f"{prefix}.weight", size, len(hadamard_products), 1)[:, :, 0]
        return weight @ hadamard_products + self(f"{prefix}.bias", size)[:, None]


def apply_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def apply_softmax(x):
    return np.exp(x) / np.exp(x).sum()


def pool_embeddings(table, ids, pooling):
    return getattr(table[ids], pooling)(0) if ids else np.zeros(table.shape[1])


def _save_model(directory, name, tensors, compute_logit, rows):
    """Write the checkpoint, rows.jsonl and expected.csv, and return the paths for `check`."""
    scores = [float(apply_sigmoid(compute_logit(row))) for row in rows]
    assert np.std(scores) > 1e-3
    torch.save(dict(tensors), directory / name)
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (directory / "expected.csv").write_text("ctr\n" + "".join(f"{score!r}\n" for score in scores))
    return directory / "rows.jsonl", directory / "expected.csv"


def _write_import_config(directory, tag_options, **settings):
    """Write the encoders and import.toml common to the DeepCTR-Torch and torch-rechub models."""
    encoders = {
        "city": make_label_encoder(["-1", *CITIES], object),
        "item": make_label_encoder(ITEMS),
    }
    scaler = make_stub_instance(
        f"{SCALER_MODULE}.StandardScaler",
        mean_=np.array([2.0, 4.0]),
        scale_=np.array([1.5, 9.0]),
        n_features_in_=2,
        feature_names_in_=np.array(["age", "price"], object),
    )
    tag_ids = {tag: np.int64(i) for i, tag in enumerate(TAGS, 1)}
    write_pickle(
        {"encoders": encoders, "scaler": scaler, "tags": tag_ids}, directory / "preprocess.pkl"
    )
    categorical_options = {
        "vocabulary": "preprocess.pkl:encoders/{name}",
        "fill": "-1",
        "unknown": "mean",
    }
    tag_options |= {"vocabulary": "preprocess.pkl:tags", "unknown": "zeros", "separator": "|"}
    groups = [
        {
            "type": "numeric",
            "names": ["price", "age"],
            "fill": 0,
            "scaler": "preprocess.pkl:scaler",
        },
        {"type": "list", "names": ["tags"], "max_length": 3, **tag_options},
        {"type": "categorical", "names": ["item", "city"], **categorical_options},
    ]
    config = {"checkpoint": "model.pth", **settings, "features": groups}
    (directory / "import.toml").write_text(tomli_w.dumps(config))


def _encode_row(row, keep):
    tags = [
        TAGS.index(tag) + 1 for tag in (row["tags"][:3] if keep == "first" else row["tags"][-3:])
    ]
    numbers = np.array([((row["price"] or 0) - 4) / 9, (row["age"] - 2) / 1.5])
    return ITEMS.index(row["item"]), [None, *CITIES].index(row["city"]), tags, numbers


def write_deepctr_model(
    directory,
    cross="matrix",
    depth=2,
    hidden=(5, 4),
    activation="relu",
    norm=False,
    cin=(),
    split_half=False,
    pooling="mean",
    dims=(3, 3, 3),
    linear_features=("item", "city", "tags", "price", "age"),
):
    tensors = LazyStateDict()

    def embed_fields(prefix, widths, item, city, tags):
        return [
            tensors(f"{prefix}.item.weight", 4, widths[0])[item],
            tensors(f"{prefix}.city.weight", 4, widths[1])[city],
            pool_embeddings(tensors(f"{prefix}.tags.weight", 5, widths[2]), tags, pooling),
        ]

    def apply_cross_layers(x0):
        x, width = x0, len(x0)
        for i in range(depth):
            b = tensors("crossnet.bias", depth, width, 1)[i]
            if cross == "mix":
                sizes = {"U": width, "V": width, "C": 2}
                factors = [
                    tensors(f"crossnet.{letter}_list", depth, 3, size, 2)[i]
                    for letter, size in sizes.items()
                ]
                x = tensors.apply_mix_layer(x0, x, *factors, b)
            elif cross == "vector":
                x = x0 * (x @ tensors("crossnet.kernels", depth, width, 1)[i]) + b[:, 0] + x
            else:
                x = x0 * (tensors("crossnet.kernels", depth, width, width)[i] @ x + b[:, 0]) + x
        return x

    def compute_cin_logit(fields):
        feature_maps, sums = fields, []
        for i, size in enumerate(cin):
            feature_maps = tensors.apply_cin_layer(f"cin.conv1ds.{i}", feature_maps, fields, size)
            feature_maps = direct_maps = tensors.apply_activation(
                activation, "cin.activation", feature_maps
            )
            if split_half and i < len(cin) - 1:
                feature_maps, direct_maps = np.split(feature_maps, 2)
            sums += list(direct_maps.sum(1))
        return tensors("cin_linear.weight", 1, len(sums))[0] @ sums

    def compute_logit(row):
        *ids, numbers = _encode_row(row, "last")
        fields = embed_fields("embedding_dict", dims, *ids)
        x = x0 = np.concatenate([*fields, numbers])
        for i, width in enumerate(hidden):
            x = tensors.apply_linear(f"dnn.linears.{i}", x, width)
            x = tensors.apply_batch_norm(f"dnn.bn.{i}", x) if norm else x
            x = tensors.apply_activation(activation, f"dnn.activation_layers.{i}", x)
        head_input = [*(apply_cross_layers(x0) if cross and depth else []), *(x if hidden else [])]
        total = tensors("out.bias", 1)[0] + (compute_cin_logit(fields) if cin else 0)
        total += (
            tensors("dnn_linear.weight", 1, len(head_input))[0] @ head_input if head_input else 0
        )
        if "item" in linear_features:
            total += sum(embed_fields("linear_model.embedding_dict", (1, 1, 1), *ids))[0]
        numeric_by_name = dict(zip(("price", "age"), numbers, strict=True))
        values = [numeric_by_name[name] for name in linear_features if name in numeric_by_name]
        return total + (values @ tensors("linear_model.weight", len(values), 1))[0]

    tags = {"keep": "last", "pooling": pooling, "mask": "padding-id"}
    settings = {"cin_activation": activation, "linear_features": linear_features}
    _write_import_config(directory, tags, activation=activation, **settings)
    return _save_model(
        directory, "model.pth", tensors, compute_logit, make_rows(include_unknown=False)
    )


def write_rechub_model(
    directory, cross="matrix", structure="parallel", activation="relu", mask="padding-id"
):
    tensors = LazyStateDict()

    def compute_logit(row):
        item, city, tags, numbers = _encode_row(row, "first")
        tags += [0] * (3 - len(tags)) if mask == "none" else []
        fields = [
            pool_embeddings(tensors("embedding.embed_dict.tags.weight", 5, 3), tags, "mean"),
            tensors("embedding.embed_dict.item.weight", 4, 3)[item],
            tensors("embedding.embed_dict.city.weight", 4, 3)[city],
        ]
        x = x0 = np.concatenate([*fields, numbers])
        for i in range(2):
            if cross == "mix":
                x = tensors.apply_indexed_mix_layer(x0, x, i, "uvc")
            else:
                prefix, output_width = ("cn", 1) if cross == "vector" else ("crossnet", len(x))
                projection = tensors(f"{prefix}.w.{i}.weight", output_width, len(x)) @ x
                x = x0 * projection + tensors(f"{prefix}.b.{i}", len(x)) + x
        if structure != "crossnet_only":
            prefix = "mlp.mlp" if cross == "vector" else f"{structure}_dnn.mlp"
            hidden = x if structure == "stacked" else x0
            for i in (0, 4):
                hidden = tensors.apply_batch_norm(
                    f"{prefix}.{i + 1}", tensors.apply_linear(f"{prefix}.{i}", hidden, 5)
                )
                hidden = tensors.apply_activation(activation, f"{prefix}.{i + 2}", hidden)
            x = hidden if structure == "stacked" else np.concatenate([x, hidden])
        return tensors.apply_linear("linear.fc", x, 1)[0]

    _write_import_config(
        directory, {"keep": "first", "pooling": "mean", "mask": mask}, activation=activation
    )
    return _save_model(
        directory, "model.pth", tensors, compute_logit, make_rows(include_unknown=False)
    )


def _write_fuxictr_files(directory, config, tag_options, pretrained, processor):
    # "item" shares its vocabulary with a string feature, whose "5" must not match the integer 5.
    categories = {"city": CITIES, "item": [*ITEMS, "5"], "tags": TAGS, "band": [-2, -1, 0, 1, 2, 5]}
    vocabularies = {
        name: {category: row for row, category in enumerate(["__PAD__", *values, "__OOV__"])}
        for name, values in categories.items()
    }
    columns = [
        {"name": "tags", "dtype": "str", "type": "sequence", "splitter": "|", **tag_options},
        {"name": "band", "dtype": "float", "type": "categorical"},
        {"name": "price", "dtype": "float", "type": "numeric", "normalizer": "MinMaxScaler"},
        {"name": "city", "dtype": "str", "type": "categorical"},
        {"name": "item", "dtype": "int", "type": "categorical"},
        {"name": "age", "dtype": "int", "type": "meta"},
    ]
    columns[1]["preprocess"], columns[2]["fill_na"] = "convert_to_bucket(price)", 5
    specs = {column["name"]: {"type": column["type"]} for column in columns}
    for name, vocabulary in vocabularies.items():
        specs[name]["vocab_size"] = len(vocabulary)
    specs["tags"] |= {"max_len": 3, "feature_encoder": tag_options["feature_encoder"]}
    if pretrained:
        specs["city"] |= {"pretrained_emb": "city.npz", "pretrain_usage": pretrained, "oov_idx": 2}
    processors = {
        f"{name}::tokenizer": make_stub_instance(
            "fuxictr.preprocess.tokenizer.Tokenizer", vocab=vocabulary
        )
        for name, vocabulary in vocabularies.items()
    }
    arrays = {"min_": np.array([0.25]), "scale_": np.array([0.05])}
    scaler = make_stub_instance(f"{SCALER_MODULE}.MinMaxScaler", feature_range=(0, 1), **arrays)
    normalizer = make_stub_instance(
        "fuxictr.preprocess.normalizer.Normalizer", normalizer=scaler.transform
    )
    processors["price::normalizer"] = normalizer

    data_directory, config_directory = directory / "data/shop", directory / "config"
    data_directory.mkdir(parents=True)
    config_directory.mkdir()
    write_pickle(
        make_stub_instance(processor, feature_cols=columns, processor_dict=processors),
        data_directory / "feature_processor.pkl",
    )
    (data_directory / "feature_vocab.json").write_text(json.dumps(vocabularies))
    features = [{name: spec} for name, spec in specs.items()]
    (data_directory / "feature_map.json").write_text(
        json.dumps({"labels": ["y"], "features": features})
    )
    (config_directory / "dataset_config.yaml").write_text(
        yaml.dump({"shop": {"feature_cols": columns}})
    )
    sections = {"Base": {"embedding_dim": 3}, "trial": {"dataset_id": "shop", **config}}
    (config_directory / "model_config.yaml").write_text(yaml.dump(sections))
    return vocabularies


def write_fuxictr_model(
    directory,
    padding="post",
    pooling="Average",
    pretrained=None,
    processor="fuxictr.datasets.criteo.CustomizedFeatureProcessor",
    **config,
):
    config = {"model": "DCNv2", "num_cross_layers": 2, "num_experts": 3, "low_rank": 2} | config
    for key in ("dnn", "stacked_dnn", "parallel_dnn"):
        config.setdefault(f"{key}_hidden_units", [5, 4])
    tags = {"padding": padding, "feature_encoder": f"layers.Masked{pooling}Pooling()"}
    vocabularies = _write_fuxictr_files(directory, config, tags, pretrained, processor)
    tensors = LazyStateDict()

    def embed_fields(row, prefix, dim, pooling, pretrained=None):
        prefix = f"{prefix}embedding_layer.embedding_layer.embedding_layers"

        def get_ids(name, values):
            return [
                vocabularies[name].get(value, vocabularies[name]["__OOV__"]) for value in values
            ]

        def get_table(name, suffix="", width=dim):
            shape = len(vocabularies[name]), width
            return tensors(f"{prefix}.{name}{suffix}.weight", *shape, zero_first_row=True)

        price = 5 if row["price"] is None else row["price"]
        band = math.floor(math.log(price) ** 2) if price > 2 else int(price)
        truncated_tags = row["tags"][:3] if padding == "post" else row["tags"][-3:]
        [city] = get_ids("city", [row["city"]])
        if pretrained:
            pretrained_vector = get_table("city", ".pretrain_embedding", 4)[city]
            id_vector = get_table("city", ".id_embedding")[city] * (city <= 2)
            pretrained_vector = (
                np.concatenate([pretrained_vector, id_vector])
                if pretrained == "concat"
                else pretrained_vector
            )
            projected = (
                tensors(f"{prefix}.city.proj.weight", dim, len(pretrained_vector))
                @ pretrained_vector
            )
        return [
            pool_embeddings(get_table("tags"), get_ids("tags", truncated_tags), pooling),
            get_table("band")[get_ids("band", [band])[0]],
            tensors(f"{prefix}.price.weight", dim, 1)[:, 0] * (price * 0.05 + 0.25),
            projected + id_vector * (pretrained == "sum")
            if pretrained
            else get_table("city")[city],
            get_table("item")[get_ids("item", [row["item"]])[0]],
        ]

    def apply_mlp(name, x, output=False):
        modules = (f"{name}.mlp.{i}" for i in range(99))
        activations = config.get("dnn_activations", ["relu", "relu"])
        for width, activation in zip(config[f"{name}_hidden_units"], activations, strict=True):
            x = tensors.apply_linear(next(modules), x, width)
            x = tensors.apply_batch_norm(next(modules), x) if config.get("batch_norm") else x
            x = (
                tensors.apply_activation(activation, next(modules), x, per_unit=True)
                if activation
                else x
            )
            if config.get("net_dropout"):
                next(modules)
        return tensors.apply_linear(next(modules), x, 1)[0] if output else x

    def compute_xdeepfm_logit(row, fields):
        feature_maps, sums = fields, []
        for i, size in enumerate(config["cin_hidden_units"], 1):
            feature_maps = tensors.apply_cin_layer(
                f"cin.cin_layer.layer_{i}", fields, feature_maps, size
            )
            sums += list(feature_maps.sum(1))
        mlp_logit = (
            apply_mlp("dnn", np.concatenate(fields), True) if config["dnn_hidden_units"] else 0
        )
        return (
            sum(embed_fields(row, "lr_layer.", 1, "sum"))[0]
            + tensors.apply_linear("cin.fc", sums, 1)[0]
            + mlp_logit
        )

    def compute_logit(row):
        fields = embed_fields(row, "", 3, "mean" if pooling == "Average" else "sum", pretrained)
        if config["model"] == "xDeepFM":
            return compute_xdeepfm_logit(row, fields)
        x = x0 = np.concatenate(fields)
        for i in range(config["num_cross_layers"]):
            if config["model"] == "DCN":
                prefix = f"crossnet.cross_net.{i}"
                x = (
                    x
                    + x0 * (tensors(f"{prefix}.weight.weight", 1, 15) @ x)
                    + tensors(f"{prefix}.bias", 15)
                )
            elif config.get("use_low_rank_mixture"):
                x = tensors.apply_indexed_mix_layer(x0, x, i, "UVC")
            else:
                x = x + x0 * tensors.apply_linear(f"crossnet.cross_layers.{i}", x, 15)
        structure = config.get("model_structure", "parallel")
        x = apply_mlp("stacked_dnn", x) if "stacked" in structure else x
        if "parallel" in structure:
            x = np.concatenate(
                [x, apply_mlp("dnn" if config["model"] == "DCN" else "parallel_dnn", x0)]
            )
        return tensors.apply_linear("fc", x, 1)[0]

    return _save_model(
        directory, "trial.model", tensors, compute_logit, make_rows(include_unknown=True)
    )


MODEL_WRITERS = {
    "deepctr": write_deepctr_model,
    "rechub": write_rechub_model,
    "fuxictr": write_fuxictr_model,
}

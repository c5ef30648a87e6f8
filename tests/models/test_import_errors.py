"""Import errors and `import.toml` template generation."""

import pickle
import subprocess
import tomllib

import numpy as np
import pytest
import torch

import ctrserve
from ctrserve.cli import main
from ctrserve.models.run import Run
from tests.support import foreign_models


class MaliciousPayload:
    """Creates the file `marker` if it is unpickled."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return subprocess.call, (["touch", str(self.marker)],)


def assert_import_rejected(library, directory, match, check=False):
    with pytest.raises(ctrserve.UserError, match=match):
        ctrserve.import_checkpoint(library, directory, directory / "run", check=check)
    assert not (directory / "run").exists()


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("deepctr", "preprocess.pkl"),
        ("deepctr", "model.pth"),
        ("fuxictr", "data/shop/feature_processor.pkl"),
        ("fuxictr", "trial.model"),
    ],
)
def test_import_rejects_malicious_pickle_without_executing_it(tmp_path, library, name):
    foreign_models.MODEL_WRITERS[library](tmp_path)
    save = pickle.dump if name.endswith(".pkl") else torch.save
    with (tmp_path / name).open("wb") as file:
        save({"scaler": MaliciousPayload(tmp_path / "marker")}, file)
    assert_import_rejected(
        library, tmp_path, "rejected: loading it would execute (subprocess|commands).call"
    )
    assert not (tmp_path / "marker").exists()


def test_import_rejects_malicious_yaml_without_executing_it(tmp_path):
    foreign_models.write_fuxictr_model(tmp_path)
    call = f"!!python/object/apply:builtins.open ['{tmp_path / 'marker'}', w]"
    replace_in_file(tmp_path / "config/model_config.yaml", "low_rank: 2", f"low_rank: {call}")
    assert_import_rejected("fuxictr", tmp_path, "not valid safe YAML")
    assert not (tmp_path / "marker").exists()


def test_pickled_model_error_suggests_saving_state_dict(tmp_path):
    torch.save(torch.nn.Linear(2, 1), tmp_path / "DCN.h5")
    assert_import_rejected("deepctr", tmp_path, r"torch.save\(model.state_dict\(\)")
    assert not (tmp_path / "import.toml").exists()


@pytest.mark.parametrize("name", ["model.pth", "preprocess.pkl"])
def test_import_reports_truncated_file_as_corrupt(tmp_path, name):
    foreign_models.write_rechub_model(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:200])
    assert_import_rejected("rechub", tmp_path, f"{name} is corrupt")


@pytest.mark.parametrize(
    ("library", "options"),
    [
        ("deepctr", {"cross": "mix", "norm": True}),
        ("deepctr", {"cross": None, "cin": (4, 3), "split_half": True, "activation": "prelu"}),
        ("rechub", {"cross": "mix"}),
        ("rechub", {"activation": "dice"}),
        ("fuxictr", {"model": "xDeepFM", "cin_hidden_units": [2, 2]}),
        ("fuxictr", {"use_low_rank_mixture": True, "batch_norm": True}),
    ],
)
def test_import_rejects_missing_misshapen_nan_and_unused_tensors(tmp_path, library, options):
    foreign_models.MODEL_WRITERS[library](tmp_path, **options)
    path = tmp_path / ("trial.model" if library == "fuxictr" else "model.pth")
    state_dict = torch.load(path)
    names = [name for name in state_dict if not name.endswith("num_batches_tracked")]
    for name in names:
        torch.save({key: tensor for key, tensor in state_dict.items() if key != name}, path)
        assert_import_rejected(library, tmp_path, "tensor")
        torch.save(state_dict | {name: state_dict[name][..., None]}, path)
        assert_import_rejected(library, tmp_path, f"{name} has the shape")
    torch.save(state_dict | {names[-1]: state_dict[names[-1]] * torch.nan}, path)
    assert_import_rejected(library, tmp_path, f"{names[-1]} must contain finite")
    torch.save(state_dict | {"attention.weight": torch.ones(1)}, path)
    assert_import_rejected(library, tmp_path, "attention.weight would be unused")


def test_import_rejects_swapped_columns(tmp_path):
    check = foreign_models.write_rechub_model(tmp_path)
    replace_in_file(tmp_path / "import.toml", '"price",\n    "age"', '"age",\n    "price"')
    assert_import_rejected(
        "rechub", tmp_path, '(?s)40 of 40 scores differ.*"age" and "price" are swapped', check
    )
    replace_in_file(tmp_path / "import.toml", '"item",\n    "city"', '"city",\n    "item"')
    assert_import_rejected("rechub", tmp_path, 'lists "city" where model.pth has "item"')


CITY_VOCABULARY = '"preprocess.pkl:encoders/{name}"'


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        ('activation = "relu"', "", "must set `activation`"),
        ('"relu"', '""', "must set `activation`"),
        ('"relu"', '"swirl"', 'activation: "swirl" cannot be imported'),
        ('"relu"', '"prelu"', r"lacks the tensor parallel_dnn.mlp.2.weight"),
        ('unknown = "mean"', "", "missing required field `unknown`"),
        ('unknown = "mean"', "unknown = 4", "its maximum id is 3"),
        ('unknown = "mean"', 'unknown = "missing"', '"item".* no entry for the fill'),
        ('pooling = "mean"', 'pooling = "concat"', "concat"),
        ("max_length", "maxlen", "unknown field `maxlen`"),
        ("checkpoint =", 'context = ["cty"]\ncheckpoint =', 'did you mean "city"'),
        ("checkpoint =", "checkpoint", "not TOML"),
        ("fill = 0", "fill = [0, 0, 0]", "2 names, but a list of 3"),
        (":scaler", ":scalar", 'did you mean "scaler"'),
        (":scaler", ":tags", "not a scikit-learn scaler"),
        ('"price"', '"cost"', '"cost".* none has this name'),
        (CITY_VOCABULARY, '["a", "b"]', "set `first_id`"),
        (CITY_VOCABULARY, "[1, 2, 3, 4, 5]", "ids from 0 to 4, but a table of 4 rows"),
        (CITY_VOCABULARY, '["1", "x", "1.0", "y"]', 'distinguishes "1" from "1.0"'),
        (CITY_VOCABULARY, '["-1", "nan", "x", "y"]', 'distinguishes "nan" from a missing value'),
    ],
)
def test_import_reports_invalid_config(tmp_path, old, new, match):
    foreign_models.write_rechub_model(tmp_path)
    replace_in_file(tmp_path / "import.toml", old, new)
    assert_import_rejected("rechub", tmp_path, match)


@pytest.mark.parametrize(
    ("name", "old", "new", "match"),
    [
        ("config/model_config.yaml", "DCNv2", "FinalMLP", "FinalMLP"),
        ("config/model_config.yaml", "low_rank: 2", "task: regression", "regression"),
        ("config/model_config.yaml", "trial:", "other:", 'a section "trial"'),
        ("config/model_config.yaml", "low_rank: 2", "dnn_activations: GLU", '"GLU" cannot'),
        ("config/dataset_config.yaml", "padding: post", "padding: pre", "fitted with a different"),
        ("data/shop/feature_vocab.json", "Oslo", "Bern", '"city".* differ'),
        ("data/shop/feature_map.json", "MaskedAverage", "KMax", "feature_encoder .*KMax"),
        ("data/shop/feature_map.json", '"meta"', '"embedding"', '"age".*embedding'),
    ],
)
def test_import_reports_unsupported_fuxictr_option(tmp_path, name, old, new, match):
    foreign_models.write_fuxictr_model(tmp_path)
    replace_in_file(tmp_path / name, old, new)
    assert_import_rejected("fuxictr", tmp_path, match)


def test_custom_preprocess_function_requires_precomputed_setting(tmp_path):
    foreign_models.write_fuxictr_model(tmp_path, processor="custom.MyFeatureProcessor")
    (tmp_path / "older.model").touch()
    assert_import_rejected("fuxictr", tmp_path, "2 checkpoints; select one")
    (tmp_path / "import.toml").write_text('checkpoint = "trial.model"')
    assert_import_rejected("fuxictr", tmp_path, r'convert_to_bucket.*precomputed = \["band"\]')
    (tmp_path / "import.toml").write_text('checkpoint = "trial.model"\nprecomputed = ["band"]')
    run = ctrserve.import_checkpoint("fuxictr", tmp_path, tmp_path / "run", check=False)
    assert "band" in run.encoder.parser.slots


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda lines: lines[:-1], "has 40 rows, but .* has 39"),
        (lambda lines: [*lines[:-1], "nan"], "line 41.*expected a probability"),
        (lambda lines: [*lines[:-1], f"{float(lines[-1]) + 2e-5}"], "1 of 40 scores .* line 40"),
        (lambda lines: ["guess", *lines[1:]], 'a column "score"'),
    ],
)
def test_check_fails_on_one_invalid_prediction(tmp_path, change, match):
    rows, expected = foreign_models.write_rechub_model(tmp_path)
    expected.write_text("\n".join(change(expected.read_text().splitlines())))
    assert_import_rejected("rechub", tmp_path, match, (rows, expected))


def test_command_stops_without_check_unless_told_no_check(tmp_path, capsys):
    foreign_models.write_rechub_model(tmp_path)
    command = ["import", "rechub", str(tmp_path), "--out", str(tmp_path / "run")]
    assert main(command) == 1
    assert "--no-check" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
    assert main([*command, "--no-check"]) == 0


def test_command_writes_template_that_imports_once_completed(tmp_path, capsys):
    rows, expected = foreign_models.write_deepctr_model(tmp_path, cross=None, cin=(3,))
    np.savetxt(expected, np.loadtxt(expected, skiprows=1))  # no header
    config = tmp_path / "custom.toml"
    command = ["import", "deepctr", tmp_path, "--out", tmp_path / "run", "--config", config]
    command = list(map(str, [*command, "--check", rows, expected]))
    assert main(command) == 1
    template_text = config.read_text()
    assert '"preprocess.pkl:encoders/{name}" (LabelEncoder)' in template_text
    categorical_group, numeric_group = tomllib.loads(template_text)["features"]
    assert (categorical_group["names"], numeric_group["names"]) == (
        ["item", "city", "tags"],
        ["???", "???"],
    )

    assert main(command) == 1
    assert "in activation, cin_activation, vocabulary, fill, unknown" in capsys.readouterr().err
    assert config.read_text() == template_text

    replace_in_file(config, 'activation = "???"', 'activation = "relu"')
    blocks = (tmp_path / "import.toml").read_text().partition("[[features]]")
    config.write_text(config.read_text().partition("[[features]]")[0] + "".join(blocks[1:]))
    assert main(command) == 0
    assert "40 rows match" in capsys.readouterr().out
    assert len(Run.load(tmp_path / "run").sample) == 40
    assert main(command) == 1
    assert "already exists" in capsys.readouterr().err


def test_import_writes_template_despite_rejected_pickle(tmp_path):
    foreign_models.write_rechub_model(tmp_path)
    (tmp_path / "import.toml").unlink()
    (tmp_path / "model.pth").rename(tmp_path / "model.pkl")
    (tmp_path / "other.pkl").write_bytes(pickle.dumps(MaliciousPayload(tmp_path / "marker")))
    assert_import_rejected("rechub", tmp_path, "a template was written to")
    template_text = (tmp_path / "import.toml").read_text()
    assert tomllib.loads(template_text)["checkpoint"] == "model.pkl"
    assert '"other.pkl" (not a supported encoder pickle' in template_text
    assert not (tmp_path / "marker").exists()


def test_import_rejects_checkpoint_from_different_library(tmp_path):
    foreign_models.write_rechub_model(tmp_path)
    (tmp_path / "import.toml").unlink()
    assert_import_rejected("deepctr", tmp_path, "not a DCN or xDeepFM from deepctr")

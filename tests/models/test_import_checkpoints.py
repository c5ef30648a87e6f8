"""Checkpoints saved by the real libraries, imported with the documented configs and scored over HTTP."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ctrserve
from tests.support.servers import Server

DOC_PAGE = Path(__file__).parents[2] / "docs/importing.md"
CASES = [
    f"{library}-{model}"
    for library in ("deepctr", "fuxictr", "rechub")
    for model in ("dcn", "dcnv2", "dcnv2-movielens", "dcnmix", "xdeepfm")
    if (library, model) != ("rechub", "xdeepfm")
]


def read_documented_config(directory):
    library = "DeepCTR-Torch" if directory.name.startswith("deepctr") else "torch-rechub"
    title = f"{library}, {'MovieLens' if 'movielens' in directory.name else 'Criteo'}"
    config_text = re.search(
        f"```toml\n# {title}\n(.*?)```", DOC_PAGE.read_text("utf-8"), re.DOTALL
    )[1]
    for weights in directory.glob("*_weights.h5"):
        config_text = config_text.replace("DCN_weights.h5", weights.name)
    return config_text.replace("# cin_", "cin_") if "xdeepfm" in directory.name else config_text


def import_case(directory, output_directory, edit_config=str):
    library, config = directory.name.partition("-")[0], None
    if library != "fuxictr":
        config = output_directory / f"{directory.name}.toml"
        config.write_text(edit_config(read_documented_config(directory)))
    check = directory / "rows.csv", directory / "expected.csv"
    ctrserve.import_checkpoint(
        library, directory, output_directory / directory.name, check=check, config=config
    )
    return output_directory / directory.name


@pytest.fixture(scope="module")
def server(shared, tmp_path_factory):
    runs_directory, store = tmp_path_factory.mktemp("runs"), tmp_path_factory.mktemp("imported")
    for case in CASES:
        ctrserve.export_run(
            import_case(shared / "checkpoints" / case, runs_directory), store / case
        )
    with Server(store) as server:
        yield server


def read_typed_rows(path):
    """Read rows with the JSON types that a client would send: numbers, nulls and lists."""
    table = pd.read_csv(path, dtype={f"C{i}": str for i in range(1, 27)})
    if "genres" in table:
        table["genres"] = [text.split("|") if text else [] for text in table["genres"].fillna("")]
    return table.astype(object).where(table.notna(), None).to_dict("records")


@pytest.mark.parametrize("case", CASES)
def test_served_scores_match_library_predictions(case, shared, server):
    directory = shared / "checkpoints" / case
    expected = np.loadtxt(directory / "expected.csv", skiprows=1)
    with (directory / "rows.csv").open(newline="") as file:
        batch_scores = server.fetch_scores(case, {"rows": list(csv.DictReader(file))})
    single_row_scores = [
        server.fetch_scores(case, {"rows": [row]})[0]
        for row in read_typed_rows(directory / "rows.csv")
    ]
    np.testing.assert_allclose(
        [batch_scores, single_row_scores], [expected, expected], rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        ('"I1", "I2"', '"I2", "I1"', "the check failed"),
        ('"C1", "C2"', '"C2", "C1"', "different order"),
        ("DCN_weights.h5", "DCN.h5", r"deepctr_torch.*state_dict"),
    ],
)
def test_import_with_incorrect_config_saves_no_run(shared, tmp_path, old, new, match):
    directory = shared / "checkpoints/deepctr-dcn"
    with pytest.raises(ctrserve.UserError, match=match):
        import_case(directory, tmp_path, lambda config_text: config_text.replace(old, new))
    assert not (tmp_path / directory.name).exists()

"""Each input in ../shared/cases gives the result that its README specifies."""

import json

import pytest

from ctrserve.cli import main


@pytest.fixture
def run_cli(shared, case, tmp_path, monkeypatch, capsys):
    """Run a command in the case's directory, and return its stdout, or its stderr if it fails."""
    monkeypatch.chdir(shared / "cases" / case)

    def run_command(command, expected_status=0):
        capsys.readouterr()
        status = main([word.replace("RUN", str(tmp_path / "run")) for word in command.split()])
        output = capsys.readouterr()
        assert status == expected_status, output.err
        return output.err if status else output.out

    return run_command


def format_train_command(data):
    return f"train {data} --config config.toml --out RUN"


@pytest.mark.parametrize(
    ("case", "data"),
    [
        ("spark-folder", "day.parquet"),
        ("double-colon", "log.dat"),
        ("null-marker-number", "log.tsv"),
    ],
)
def test_case_trains_on_all_rows(run_cli, data):
    assert "trained on 600 rows" in run_cli(format_train_command(data))


@pytest.mark.parametrize(
    ("case", "data", "first", "second"),
    [
        ("decimal-comma", "train.csv", "clean.csv", "saved.csv"),
        ("decomposed-accent", "train.csv", "clean.csv", "saved.csv"),
        ("nbsp-after-number", "train.csv", "clean.csv", "saved.csv"),
        ("totals-row", "train.csv", "clean.csv", "saved.csv"),
        ("tsv-leading-quote", "log.tsv", "row.tsv", "request.jsonl"),
    ],
)
def test_case_files_get_equal_scores(run_cli, data, first, second):
    run_cli(format_train_command(data))
    assert run_cli(f"score RUN {first}") == run_cli(f"score RUN {second}")


@pytest.mark.parametrize(
    ("case", "suffix"), [("float-vector", "parquet"), ("weighted-list", "tsv")]
)
def test_case_column_is_learned(run_cli, suffix):
    run_cli(format_train_command(f"log.{suffix}"))
    assert json.loads(run_cli(f"evaluate RUN later.{suffix} --json"))["auc"] > 0.8


@pytest.mark.parametrize(
    ("case", "data", "message"),
    [
        ("spreadsheet-ids", "log.csv", 'column "ad_id"'),
        ("label-leak", "log.csv", 'exclude_columns = ["stars"]'),
        ("ffm-lines", "log.txt", "libffm"),
        ("tfrecord-message", "log.tfrecord", "TFRecord"),
    ],
)
def test_case_is_rejected_with_cause(run_cli, data, message):
    assert message in run_cli(format_train_command(data), expected_status=1)


@pytest.mark.parametrize("case", ["compiled-checkpoint"])
def test_case_checkpoint_imports(run_cli):
    assert "columns" in run_cli("import rechub saved --out RUN --no-check")

"""Run the documented commands and configs verbatim on a small click log."""

import asyncio
import json
import re
import shutil
import tomllib
from contextlib import chdir

import httpx
import numpy as np
import pandas as pd
import pytest

from ctrserve import Scorer
from ctrserve.cli import main
from ctrserve.export.compression import candidates, search
from ctrserve.export.compression.latency import Timing
from tests.support.ads import make_ad_rows
from tests.support.manual import (
    CHECKOUT,
    PAGES,
    extract_code_blocks,
    extract_commands,
    extract_table_keys,
    read_page,
)


def write_log(path, row_count, seed):
    rng = np.random.default_rng(seed)
    ad_indices, price = rng.integers(20, size=row_count), rng.lognormal(3, 0.5, row_count).round(2)
    columns = {
        "user_id": rng.integers(50, size=row_count),
        "ad_id": [f"ad-{ad_index}" for ad_index in ad_indices],
        "price": price,
        "tags": rng.choice(["", "new", "new,sale", "sale,eco", "eco,new,sale"], row_count),
        "click": (rng.random(row_count) < 0.05 + 0.7 * (ad_indices % 2)).astype(int),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    """Return a directory with the files that the docs reference, and the run `runs/ads`."""
    directory = tmp_path_factory.mktemp("manual")
    write_log(directory / "clicks.csv", 600, seed=0)
    write_log(directory / "later.csv", 2000, seed=1)
    with chdir(directory):
        assert main(extract_commands("README.md")[0]) == 0
    return directory


@pytest.fixture
def run_cli(log_directory, tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in a copy of `log_directory` and returns its stdout."""
    monkeypatch.chdir(shutil.copytree(log_directory, tmp_path / "work"))

    def run_cli(arguments):
        exit_code, captured = main([*map(str, arguments)]), capsys.readouterr()
        assert exit_code == 0, captured.err
        return captured.out

    return run_cli


def get_help_text(capsys, *command):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    return capsys.readouterr().out


def test_docs_cover_every_command_and_option(capsys):
    manual = "".join(map(read_page, PAGES))
    command_names = re.findall(r"^    (\w+) ", get_help_text(capsys), re.MULTILINE)
    assert {"demo", "loadtest"} <= set(command_names)
    for name in command_names:
        assert f"ctrserve {name}" in manual
        for option in re.findall(r"^  (--[\w-]+)", get_help_text(capsys, name), re.MULTILINE):
            assert re.search(rf"{option}(?![\w-])", manual), f"{name} {option}"


def test_version_matches_latest_changelog_entry(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    latest_version = re.search(r"^## (.*)", read_page("CHANGELOG.md"), re.MULTILINE)[1]
    assert capsys.readouterr().out == f"ctrserve {latest_version}\n"


def test_doc_links_resolve_to_files_and_anchors():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"]\((?!http)([^)]+)", read_page(page))
    ]
    readme_links = {link for page, link in links if page.name == "README.md"}
    assert readme_links >= {f"docs/{page.name}" for page in PAGES[1:]}
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page.name, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target).lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, (page.name, link)


def test_readme_commands_evaluate_and_export_run(run_cli):
    _, evaluate, export, serve = extract_commands("README.md")
    assert float(re.search(r"auc +(\S+)", run_cli(evaluate))[1]) > 0.8
    assert run_cli(export) == f"{serve[1]}/ads/1\n"


def test_training_commands_write_scores(run_cli):
    for line in extract_commands("docs/training.md"):
        run_cli(line)
    scores = pd.read_csv("scores.csv")
    assert list(scores) == ["score"]
    assert scores["score"].corr(pd.read_csv("later.csv")["click"]) > 0.5


@pytest.mark.parametrize("page", ["docs/features.md", "docs/training.md"])
def test_train_saves_documented_config_with_run(run_cli, page, tmp_path):
    (text,) = extract_code_blocks(page, "toml")
    text += "epochs = 1" if "[training]" in text else "[training]\nepochs = 1"
    (tmp_path / "config.toml").write_text(text)
    run_cli(
        ["train", "clicks.csv", "--config", tmp_path / "config.toml", "--out", tmp_path / "run"]
    )
    input_config, saved_config = (
        pd.json_normalize(tomllib.loads((directory / "config.toml").read_text())).iloc[0].to_dict()
        for directory in (tmp_path, tmp_path / "run")
    )
    assert input_config.items() <= saved_config.items()


def test_export_and_inspect_commands_print_documented_output(run_cli):
    assert [run_cli(line) for line in extract_commands("docs/exporting.md")] == [
        "store/ads/1\n",
        "store/ads/2\n",
    ]
    assert "version 2: held" in run_cli(["route", "store/ads"])
    inspect_run, inspect_bundle, *_ = extract_commands("docs/inspect-and-shrink.md")
    assert "Strongest pairs" in run_cli(inspect_run)
    assert extract_table_keys("docs/inspect-and-shrink.md", "JSON key") <= set(
        json.loads(run_cli(inspect_bundle))
    )


def test_shrink_command_saves_accurate_run(run_cli, monkeypatch):
    def time_by_parameter_count(networks, _sample):
        return [
            Timing(sum(weight.numel() for weight in network.parameters()), 0)
            for network in networks
        ]

    monkeypatch.setattr(search, "time_networks", time_by_parameter_count)
    monkeypatch.setattr(search, "_MIN_DISTILLATION_ROWS", 20_000)
    monkeypatch.setattr(candidates, "_REDUCTION_LEVELS", ((2, 2, False),))
    shrink_command = extract_commands("docs/inspect-and-shrink.md")[2]
    assert "Saved runs/small" in run_cli(shrink_command)
    assert json.loads(run_cli(["evaluate", "runs/small", "later.csv", "--json"]))["auc"] > 0.8


def test_route_commands_assign_documented_roles(run_cli, ads_store):
    for version_number in range(1, 6):
        shutil.copytree(ads_store / "ads" / "1", f"store/ads/{version_number}")
    routes = [line for line in extract_commands("docs/operating.md") if line[0] == "route"]
    canary = "4: canary (10% of requests)"
    roles = ["5: live", "3: live (pinned)", "5: live", f"{canary}\n", f"{canary}, and shadow"]
    roles += ["5: rejected", "3: live (promoted)", "is served"]
    for route, role in zip(routes, roles, strict=True):
        assert f"version {role}" in run_cli(route)


def test_loadtest_commands_report_documented_keys(run_cli, ads_server):
    pd.DataFrame(make_ad_rows(400)).to_parquet("clicks.parquet")
    url = f"{ads_server.url}/v1/models/ads/score"
    for line in extract_commands("docs/load-testing.md"):
        line = [
            {"$URL": url, "clicks.csv": "clicks.parquet"}.get(argument, argument)
            for argument in line
        ]
        report = json.loads(run_cli([*line, "--duration", 0.2, "--json"]))
        assert (report["model"], report["rows"]) == ("ads", 200)
        assert any(step["rows_per_second"] for step in report["steps"])
    assert extract_table_keys("docs/load-testing.md", "Key") <= set(report)


def test_create_app_example_serves_scores(run_cli, ads_store):
    shutil.copytree(ads_store, "store")
    (code,) = [
        block
        for block in extract_code_blocks("docs/http-api.md", "python")
        if "create_app" in block
    ]
    namespace, rows = {}, make_ad_rows(3)
    exec(code, namespace)
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(namespace["app"]), base_url="http://app"
    )
    response = asyncio.run(client.post("/v1/models/ads/score", json={"rows": rows}))
    assert response.json()["scores"] == pytest.approx(Scorer("store/ads").score(rows))


def test_import_commands_export_bundle(run_cli, shared):
    shutil.copytree(shared / "checkpoints" / "fuxictr-dcn", "DIRECTORY")
    shutil.rmtree("runs")
    for name in ("rows.csv", "expected.csv"):
        shutil.copy(f"DIRECTORY/{name}", name)
    import_output, export_output = map(run_cli, extract_commands("docs/importing.md"))
    assert "rows match" in import_output
    assert export_output == "store/ads/1\n"


@pytest.mark.parametrize("name", ["avazu", "criteo", "kuairand"])
def test_example_config_trains_on_unmodified_dataset(run_cli, shared, name, tmp_path):
    (log,) = (shared / "data" / name).glob("[sv]a*")  # the sample, or the smaller file
    text = (CHECKOUT / "examples" / f"{name}.toml").read_text()
    (tmp_path / "config.toml").write_text(f"{text}\n[training]\nepochs = 1\nbatch_size = 512\n")
    run_cli(["train", log, "--config", tmp_path / "config.toml", "--out", "runs/example"])
    assert json.loads(run_cli(["evaluate", "runs/example", log, "--json"]))["auc"] > 0.65

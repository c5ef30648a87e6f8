import json
import subprocess
import sys

import pytest

from ctrserve import export_run
from ctrserve.cli import main
from ctrserve.export.latency import build_request_tensors
from ctrserve.features.schema import Categorical
from tests.support.ads import FEATURES, make_ad_run
from tests.support.browser import ParsedHtml, render_page

SPECIAL_NAME = "<b>é&'$x$'名\u202e"
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, onnx=None, safetensors=None, tqdm=None);"
    "from ctrserve.cli import main; sys.exit(main())"
)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """A dcn-mix `run` with special characters in a feature name, its bundle and its reports."""
    output_directory = tmp_path_factory.mktemp("inspect")
    run = make_ad_run(features=[*FEATURES, Categorical(name=SPECIAL_NAME, size=6)], kind="dcn-mix")
    for index, row in enumerate(run.sample):
        row[SPECIAL_NAME] = ["top", "side", "feed"][index % 3]
    run.network.embedding.table.data[run.encoder.layout.table_rows[SPECIAL_NAME]] *= 5
    run.save(output_directory / "run")
    export_run(run, output_directory / "ads")
    arguments = [
        "inspect",
        output_directory / "ads",
        "--json",
        "--html",
        output_directory / "page.html",
    ]
    with (output_directory / "report.json").open("wb") as report:
        subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], check=True, stdout=report)
    return output_directory


def test_bundle_report_without_torch_matches_run_report(output_directory, capsys):
    assert main(["inspect", str(output_directory / "run"), "--json"]) == 0
    run_report = json.loads(capsys.readouterr().out)
    bundle_report = json.loads((output_directory / "report.json").read_bytes())
    for key in run_report.keys() - {"path", "latency", "bundle_bytes", "pairs"}:
        assert run_report[key] == bundle_report[key]
    assert run_report["pairs"]["features"] == bundle_report["pairs"]["features"]
    assert run_report["pairs"]["strengths"][0] == pytest.approx(
        bundle_report["pairs"]["strengths"][0], 1e-3
    )
    assert (len(run_report["cross_matrices"]), len(run_report["gates"])) == (6, 3)
    assert [point["rows"] for point in run_report["latency"]] == [1, 10, 50, 200, 1000]
    assert all(point["ms"] > 0 < point["one_context_ms"] for point in run_report["latency"])
    assert bundle_report["bundle_bytes"] == sum(
        p.stat().st_size for p in (output_directory / "ads/1").iterdir()
    )


def test_text_report_has_all_sections_and_escapes_control_characters(output_directory, capsys):
    assert main(["inspect", str(output_directory / "ads")]) == 0
    text = capsys.readouterr().out
    for expected in (
        "as served",
        "Latency",
        "Every expert is in use",
        "leading singular values",
        "\\u202e",
    ):
        assert expected in text
    assert "\u202e" not in text


def test_browser_renders_feature_names_as_text(output_directory, tmp_path):
    page = ParsedHtml(render_page((output_directory / "page.html").as_uri(), tmp_path))
    assert page.tags.count("svg") == 6  # latency, gates, pairs, and a spectrum for each layer
    assert SPECIAL_NAME.replace("\u202e", "\\u202e") in page.texts
    assert not {"b", "script", "img"} & set(page.tags)
    urls = [value for name, value in page.attributes if name.endswith(("src", "href"))]
    assert [url for url in urls if not url.startswith("#")] == ["data:,"]


def test_export_succeeds_when_diagnostics_fail(monkeypatch, tmp_path, capsys, caplog):
    monkeypatch.setattr("ctrserve.export.diagnostics.compute_diagnostics", lambda *_: 1 / 0)
    bundle = export_run(make_ad_run(kind="lr"), tmp_path / "ads")
    assert "no diagnostics" in caplog.text
    assert main(["inspect", str(bundle), "--html", str(tmp_path / "new/page.html")]) == 0
    assert "has no diagnostics" in capsys.readouterr().out
    assert b"has no diagnostics" in (tmp_path / "new/page.html").read_bytes()


def test_invalid_paths_fail_without_overwriting_files(output_directory, tmp_path, capsys):
    (tmp_path / "log.csv").write_text("click\n1\n")
    assert (
        main(["inspect", str(output_directory / "ads"), "--html", str(tmp_path / "log.csv")]) == 1
    )
    assert "not an .html file" in capsys.readouterr().err
    assert (tmp_path / "log.csv").read_text() == "click\n1\n"
    assert main(["inspect", str(tmp_path / "nothing")]) == 1
    assert "does not exist" in capsys.readouterr().err


def test_latency_request_repeats_only_context_features(ads_run):
    rows = ads_run.sample[:3]
    context = {name: rows[0][name] for name in ("user", "interests", "age")}
    expected = ads_run.encoder.encode_features([row | context for row in rows * 2])
    actual = build_request_tensors(
        ads_run.encoder.layout, ads_run.encoder.encode_features(rows), 6, one_context=True
    )
    assert (actual.ids == expected.ids).all()
    assert (actual.numbers == expected.numbers).all()

"""A bundle's sample holds no training value, and its load check covers the encoder and the graph."""

import json
import shutil

import numpy as np
import pytest

from ctrserve import Scorer, UserError, export_run
from ctrserve.export.synthetic_sample import build_sample
from ctrserve.features.vocabulary import FILE_NAME
from ctrserve.runtime.store.bundle import read_manifest, write_manifest
from ctrserve.runtime.store.sample import read_sample, write_sample
from tests.support.ads import make_ad_run


def test_bundle_contains_no_value_of_sample_or_validation_rows(ads_store, tmp_path):
    model_directory = shutil.copytree(ads_store, tmp_path / "store") / "ads"
    run = make_ad_run()
    for index, row in enumerate(run.sample):
        row |= {"ad": f"person{index}@example.org", "price": 7.654321, "tags": ["private-tag"]}
    valid = tmp_path / "valid.jsonl"
    valid.write_text("".join(json.dumps(row) + "\n" for row in run.sample))
    bundle = export_run(run, model_directory, valid=valid, force=True)
    for path in bundle.iterdir():
        for value in (b"example.org", b"7.654321", b"private-tag"):
            assert value not in path.read_bytes(), path.name
    # The same model with other sample rows has an identical sample.
    assert read_sample(bundle) == read_sample(model_directory / "1")


def test_sample_reads_learned_rows_of_every_table(ads_run):
    sample = build_sample(ads_run.encoder, ads_run.compute_logits)
    layout = ads_run.encoder.layout
    ids = ads_run.encoder.resolve_values(np.array(sample.lookup_values)).ids
    for name, slot in layout.id_slots.items():
        assert len(set(ids[:, slot].flat) - set(range(layout.table_rows[name].start + 2))) >= 2


@pytest.fixture
def bundle(ads_store, tmp_path):
    return shutil.copytree(ads_store / "ads" / "1", tmp_path / "bundle")


def change_vocabulary_rows(bundle):
    entries = np.load(bundle / FILE_NAME)
    entries[:, 1] = 0
    np.save(bundle / FILE_NAME, entries)


def change_category_key(bundle):
    sample = read_sample(bundle)
    sample.row_values[0][0] ^= 1
    write_sample(bundle, sample)


@pytest.mark.parametrize("change_bundle", [change_vocabulary_rows, change_category_key])
def test_load_check_detects_changed_encoding(bundle, change_bundle):
    change_bundle(bundle)
    write_manifest(bundle, read_manifest(bundle))
    with pytest.raises(UserError, match="cannot be trusted"):
        Scorer(bundle)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_load_check_detects_error_at_low_click_rate(bundle, precision, monkeypatch):
    sample, manifest = read_sample(bundle), read_manifest(bundle)
    sample.logits = [logit - 14 for logit in sample.logits]
    write_sample(bundle, sample)
    manifest.precision = precision
    write_manifest(bundle, manifest)
    shift = -14
    monkeypatch.setattr(Scorer, "compute_logits", lambda self, t: self.session.run(t) + shift)
    Scorer(bundle)
    shift = -14.2
    with pytest.raises(UserError, match="cannot be trusted"):
        Scorer(bundle)

"""The runs that take minutes to build: the default KuaiRand model and the shrunk reference model."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import torch

import ctrserve
from benchmarks import CHECKOUT
from benchmarks.reference import TRAFFIC, build_reference_run
from benchmarks.report import log_progress
from ctrserve.export.compression.candidates import describe_architecture
from ctrserve.features.encoder import Encoder
from ctrserve.features.schema import CategoryList
from ctrserve.models.network import Network
from ctrserve.models.run import Run
from ctrserve.models.training.loop import TrainingBatch, TrainingLoop

KUAIRAND = CHECKOUT.parent / "shared" / "data" / "kuairand"

_LABEL = "click"
_TRAINING_ROWS, _VALIDATION_ROWS, _BATCH_ROWS = 300_000, 100_000, 512
_LEARNING_RATES = (1e-3,)  # one epoch
_MEAN_LOGIT, _MAIN_EFFECT_STD, _PAIR_EFFECT_STD = -1.5, 0.25, 0.5
_PAIR_COUNT, _PAIR_RANK = 4, 2


def train_kuairand_run() -> Run:
    config = CHECKOUT / "examples" / "kuairand.toml"
    with tempfile.TemporaryDirectory() as directory:
        return ctrserve.train(KUAIRAND / "train.parquet", Path(directory, "run"), config=config)


def sample_kuairand_table(row_count: int, seed: int = 0) -> pa.Table:
    table = pyarrow.parquet.read_table(KUAIRAND / "valid.parquet").drop_columns("is_click")
    return table.take(np.random.default_rng(seed).integers(0, len(table), row_count))


def list_kuairand_categories(run: Run) -> dict[str, pa.Array]:
    """Return each feature's distinct values in the training file, or its distinct list items."""
    table, categories = pyarrow.parquet.read_table(KUAIRAND / "train.parquet"), {}
    for feature in run.encoder.schema.features:
        column = table[feature.column]
        if isinstance(feature, CategoryList):
            column = pc.list_flatten(pc.split_pattern(column, feature.separator))
        categories[feature.name] = column.drop_null().unique()
    return categories


def _generate_labeled_table(encoder: Encoder, row_count: int, seed: int) -> pa.Table:
    """Sample clicks from an effect per id and per number, and low-rank effects of feature pairs."""
    table = TRAFFIC.generate_table(row_count, seed)
    ids, numbers = encoder.encode_features(table)
    weight_rng, table_size = np.random.default_rng(0), encoder.layout.table_size
    logits = _MEAN_LOGIT + weight_rng.normal(0, _MAIN_EFFECT_STD, table_size)[ids].sum(1)
    logits += numbers @ weight_rng.normal(0, _MAIN_EFFECT_STD, numbers.shape[1])
    factors = weight_rng.normal(size=(table_size, _PAIR_RANK))[ids[:, : 2 * _PAIR_COUNT]]
    pair_effects = (factors[:, ::2] * factors[:, 1::2]).sum((1, 2)) / _PAIR_RANK**0.5
    logits += _PAIR_EFFECT_STD * pair_effects
    labels = np.random.default_rng([seed, 1]).logistic(size=row_count) < logits
    return table.append_column(_LABEL, pa.array(labels))


def _train_reference_run(reference: Run, table: pa.Table) -> Run:
    """Train the reference architecture on `table`, with the reference model's encoder."""
    encoder = reference.encoder
    arrays = *encoder.encode_features(table.drop_columns(_LABEL)), np.array(table[_LABEL], "f4")
    columns = [torch.from_numpy(array).split(_BATCH_ROWS) for array in arrays]
    batches = list(map(TrainingBatch, *columns, strict=True))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Network(encoder.layout, reference.network.architecture)
        TrainingLoop(network, lambda: batches, len(table)).run_schedule(_LEARNING_RATES)
    return Run(encoder, network, reference.sample)


def shrink_reference_run() -> Run:
    """Train the reference model on synthetic clicks, and shrink it with the default budget."""
    reference = build_reference_run()
    training_table = _generate_labeled_table(reference.encoder, _TRAINING_ROWS, seed=101)
    validation_table = _generate_labeled_table(reference.encoder, _VALIDATION_ROWS, seed=102)
    with tempfile.TemporaryDirectory() as directory:
        run, data, valid, output_directory = (
            Path(directory, name) for name in ("run", "train.parquet", "valid.parquet", "shrunk")
        )
        _train_reference_run(reference, training_table).save(run)
        pyarrow.parquet.write_table(training_table, data)
        pyarrow.parquet.write_table(validation_table, valid)
        report = ctrserve.shrink_run(run, data, output_directory, valid=valid, label=_LABEL)
        if not report.saved:
            raise RuntimeError(f"shrink found no model within its AUC budget: {report}")
        shrunk = Run.load(output_directory)
    log_progress(f"shrunk to {describe_architecture(shrunk.network.architecture)}: {report.check}")
    return shrunk


TRAINED_RUNS = {"kuairand": train_kuairand_run, "dcn-v2-shrunk": shrink_reference_run}

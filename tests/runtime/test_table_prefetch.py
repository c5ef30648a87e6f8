"""The rows that a session prefetches are the rows that its graph gathers."""

import numpy as np
from msgspec.structs import replace

from ctrserve.export.folding.network import fold_network
from ctrserve.export.tracing import save_graph, trace_module
from ctrserve.runtime import session as session_module
from ctrserve.runtime.session import Session
from ctrserve.runtime.store.bundle import GRAPH_FILE
from ctrserve.runtime.table_prefetch import prefetch_rows
from tests.support.ads import FEATURES, make_ad_run


def test_session_prefetches_only_the_large_table(tmp_path, monkeypatch):
    features = [replace(f, size=20_000) if f.name == "ad" else f for f in FEATURES]
    run = make_ad_run(features=features, kind="deepfm", embedding_dim=32)
    folded, layout = fold_network(run.network), run.encoder.layout
    save_graph(trace_module(folded, layout, grouped=folded.shares_context), tmp_path)
    calls = []
    monkeypatch.setattr(session_module, "prefetch_rows", lambda *arguments: calls.append(arguments))
    tensors = run.encoder.encode_features(run.sample)
    Session(tmp_path / GRAPH_FILE, layout).run(tensors)
    [(table, ids)] = calls  # the linear term's table is too small
    np.testing.assert_array_equal(table.view(np.float32), run.network.embedding.table.detach())
    assert ids is tensors.ids


def test_kernel_reads_each_cache_line_of_each_valid_row():
    table = np.random.default_rng(0).integers(0, 256, (10, 130), np.uint8)
    ids = np.array([[3, -1, 9], [10, 2**40, 3]])
    assert prefetch_rows(table, ids) == table[[3, 9, 3], ::64].sum()

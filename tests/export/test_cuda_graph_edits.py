"""Width padding and index guards."""

import numpy as np
import pytest
import torch
from torch import nn

from ctrserve import Scorer, UserError, export_module
from ctrserve.export.graph_editor import GraphEditor, get_constant
from ctrserve.export.tracing import save_graph, simplify_graph, trace_module
from ctrserve.export.width_padding import pad_widths
from ctrserve.models.run import compute_torch_logits
from ctrserve.runtime.session import Session
from ctrserve.runtime.session_factory import open_session
from tests.runtime.test_padding import emulated_cuda  # noqa: F401
from tests.support.ads import make_ad_encoder, make_ad_rows


class CrossModule(nn.Module):
    """x0 is 130 + 2 wide."""

    def __init__(self, activation):
        super().__init__()
        self.table, self.activation = nn.Embedding(200, 130), activation
        self.cross, self.head = nn.Linear(132, 132), nn.Linear(132, 1)

    def forward(self, ids, numbers):
        x0 = torch.cat([self.table(ids[:, 0]), numbers], 1)
        x1 = x0 * self.activation(self.cross(x0)) + x0
        return self.head(x1)[:, 0] + x1.sum(1)


@pytest.mark.parametrize(("activation", "width"), [(nn.Identity(), 136), (nn.Softmax(1), 132)])
def test_width_is_padded_only_where_the_logits_stay_equal(activation, width, tmp_path):
    torch.manual_seed(0)
    encoder, module = make_ad_encoder(), CrossModule(activation).eval()
    model = trace_module(module, encoder.layout)
    pad_widths(model.graph)
    simplify_graph(model)
    assert (width, width) in [get_constant(c).shape for c in model.graph.initializers.values()]
    save_graph(model, tmp_path)
    tensors = encoder.encode_features(make_ad_rows(20))
    logits = Session(tmp_path / "model.onnx", encoder.layout).run(tensors)
    np.testing.assert_allclose(logits, compute_torch_logits(module, tensors), atol=1e-4)


class LookupModule(nn.Module):
    def __init__(self, compute_index):
        super().__init__()
        self.table, self.compute_index = nn.Embedding(4, 1), compute_index

    def forward(self, *inputs):
        return self.table(self.compute_index(*inputs)).reshape(-1)


def test_undersized_table_fails_export_though_no_sample_row_reaches_its_end(tmp_path):
    module = LookupModule(lambda features: features["price"])
    spec = {"type": "buckets", "boundaries": [1, 1.5, 9], "rows": [0, 4, 1, 2], "missing_row": 3}
    with pytest.raises(
        UserError, match=r"fails on row 4 of the feature price.*nothing was published"
    ):
        export_module(
            module, {"price": spec}, [{"price": 0.25}, {"price": 5}], tmp_path / "ads", check=False
        )


def test_ids_need_no_guard_in_the_graph(tmp_path):
    module = LookupModule(lambda features: features["ad"])
    spec = {"type": "categorical", "vocabulary": {"a": 1, "b": 3}, "unknown_row": 0}
    scorer = Scorer(
        export_module(module, {"ad": spec}, [{"ad": "a"}], tmp_path / "ads", check=False)
    )
    assert [output.name for output in scorer.session._session.get_outputs()] == ["logit"]


@pytest.mark.parametrize("mode", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_computed_index_outside_its_table_is_an_error_on_cuda(mode, request, tmp_path):
    encoder, module = make_ad_encoder(), LookupModule(lambda _, numbers: numbers[:, 1].long())
    model = trace_module(module, encoder.layout)
    if mode == "emulated":  # with a longer table, the CPU reads zeros past row 3 as CUDA does
        request.getfixturevalue("emulated_cuda")
        (lookup,) = (n for n in model.graph if np.shape(get_constant(n.inputs[0])) == (4, 1))
        table = np.pad(get_constant(lookup.inputs[0]), [(0, 20), (0, 0)])
        lookup.replace_input_with(0, GraphEditor(model.graph).add_constant(table))
        simplify_graph(model)
    save_graph(model, tmp_path)
    session = open_session(tmp_path / "model.onnx", encoder.layout, "cuda", 1, None)
    tensors = encoder.encode_features(make_ad_rows(4))
    for invalid_index in (4, -5):
        tensors.numbers[:, 1] = [0, 3, invalid_index, 1]
        with pytest.raises(IndexError, match="outside its table"):
            session.run(tensors)
    tensors.numbers[:, 1] = [0, 3, 2, 1]
    assert session.run(tensors).tolist() == compute_torch_logits(module, tensors).tolist()

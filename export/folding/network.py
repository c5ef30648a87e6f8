"""The folded form of a complete network."""

from collections.abc import Collection

from torch import Tensor, nn

from ctrserve.export.flops import count_flops_per_row
from ctrserve.export.folding.affine import make_constant, sum_tensors
from ctrserve.export.folding.cin import FoldedCin
from ctrserve.export.folding.cross import MatrixCrossNetwork, VectorCrossNetwork
from ctrserve.export.folding.inputs import FieldEmbeddings, GraphInputs, InputAffine, InputLayer
from ctrserve.export.folding.mlp import fold_mlp
from ctrserve.export.rewrites.context import is_sharing_faster
from ctrserve.models.layers.interactions import sum_pairwise_dots
from ctrserve.models.network import Network


class FoldedNetwork(nn.Module):
    """Computes the logits of `network`, evaluating `shared_features` once per group."""

    def __init__(self, network: Network, shared_features: Collection[str] = ()) -> None:
        super().__init__()
        self.shares_context = bool(shared_features)
        self.bias = make_constant(network.bias[None])
        self.has_fm = network.architecture.has_fm
        self.linear = self.input_layer = self.fields = self.cin = None
        self.towers = nn.ModuleList()
        if (linear := network.linear) is not None:
            table = make_constant(linear.embedding.table)
            self.linear = FieldEmbeddings(linear.embedding, table, linear.scalar_weights[:, None])
        if (embedding := network.embedding) is None:
            return
        table = make_constant(embedding.table)
        if network.scalar_vectors is not None:
            self.fields = FieldEmbeddings(embedding, table, network.scalar_vectors)
        if network.cin is not None and network.cin_head is not None:
            self.cin = FoldedCin(network.cin, network.cin_head, len(embedding.spans))
        input_layer = InputLayer(embedding, table, shared_features)

        def build_input_affine(weight: Tensor, bias: Tensor) -> InputAffine:
            return InputAffine(input_layer, weight[input_layer.column_order], bias)

        if network.stacked is not None and network.cross_head is not None:
            has_vector_layers = network.architecture.kind == "dcn"
            cross_class = VectorCrossNetwork if has_vector_layers else MatrixCrossNetwork
            self.towers.append(
                cross_class(network.cross, network.stacked, network.cross_head, input_layer)
            )
        if network.mlp is not None and network.mlp_head is not None:
            self.towers.append(fold_mlp(network.mlp, network.mlp_head, build_input_affine))
        self.input_layer = input_layer if len(self.towers) else None

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = GraphInputs(*tensors)
        terms = []  # each is [rows] or [1, rows]
        if self.linear is not None:
            terms.append(self.linear(inputs).squeeze(2).sum(1))
        if self.fields is not None:
            fields = self.fields(inputs)
            terms += [sum_pairwise_dots(fields)] if self.has_fm else []
            terms += [self.cin(fields)] if self.cin is not None else []
        if self.input_layer is not None:
            x0 = self.input_layer(inputs)
            terms += [tower(x0) for tower in self.towers]
        return sum_tensors([*terms, self.bias]).reshape(-1)


def fold_network(network: Network) -> FoldedNetwork:
    """Fold `network`, sharing its context features if that saves enough FLOPs to be faster."""
    features = network.layout.schema.features
    context_features = {feature.name for feature in features if feature.context}
    if 0 < len(context_features) < len(features):
        folded = FoldedNetwork(network, context_features).eval()
        saved_flops = sum(
            2 * module.per_group.weight.numel()
            for module in folded.modules()
            if isinstance(module, InputAffine) and module.per_group is not None
        )
        total_flops = count_flops_per_row(folded, network.layout, grouped=True)
        if is_sharing_faster(saved_flops, total_flops):
            return folded
        del folded  # frees its copy of the embedding table
    return FoldedNetwork(network).eval()

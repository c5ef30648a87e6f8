"""MatMul, Gemm and Einsum as one form: two operands whose axes are labeled with letters."""

import string
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.export.graph_editor import get_attributes
from ctrserve.export.rewrites.column_views import NoMatrixFormError


class Operand(NamedTuple):
    """An array without its axes of size 1, which only broadcast."""

    array: NDArray[Any]
    letters: str

    def align_axes(self, letters: str) -> NDArray[Any]:
        """Return the array with its axes in the order of `letters`, and size 1 for absent ones."""
        order = [self.letters.index(letter) for letter in letters if letter in self.letters]
        absent_axes = [axis for axis, letter in enumerate(letters) if letter not in self.letters]
        return np.expand_dims(self.array.transpose(order), tuple(absent_axes))


def label_operands(node: ir.Node, arrays: list[NDArray[Any]]) -> tuple[Operand, Operand, str]:
    """Return both operands, and the letters of the output's axes whose size is not 1."""
    *input_letters, output_letters = _get_equation(node, [array.ndim for array in arrays])
    operands = []
    for array, letters in zip(arrays, input_letters, strict=True):
        if len(set(letters)) != array.ndim or len(letters) != array.ndim:
            raise NoMatrixFormError  # a diagonal, or an ellipsis
        kept = [letter for letter, size in zip(letters, array.shape, strict=True) if size > 1]
        operands.append(Operand(array.squeeze(), "".join(kept)))
    first, second = operands
    output_letters = "".join(c for c in output_letters if c in first.letters + second.letters)
    if not set(first.letters) ^ set(second.letters) <= set(output_letters):
        raise NoMatrixFormError  # a sum over an axis of one operand alone
    return first, second, output_letters


def _get_equation(node: ir.Node, ranks: list[int]) -> list[str]:
    attributes = get_attributes(node)
    if node.op_type == "Gemm":
        first = "km" if attributes.get("transA") else "mk"
        return [first, "nk" if attributes.get("transB") else "kn", "mn"]
    if node.op_type == "MatMul":
        first, second = (string.ascii_uppercase[: max(rank - 2, 0)][::-1] for rank in ranks)
        output = max(first, second, key=len) + "mn"
        return [first + "mk"[-ranks[0] :], second + "kn"[: ranks[1]], output]
    equation = attributes["equation"].replace(" ", "")
    if len(ranks) != 2 or "->" not in equation or "." in equation:
        raise NoMatrixFormError
    return list(equation.replace("->", ",").split(","))

"""Extract builtin data from encoder pickles without executing them.

No global that a pickle references is imported or called, not even NumPy's. A name on the allowlist
resolves to a stub from this module, and any other name aborts loading.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from ctrserve.common.errors import UserError, truncate_text


class PickledObject:
    """A stub for a pickled object: its class name, constructor arguments and state."""

    qualified_name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def class_name(self) -> str:
        return self.qualified_name.rpartition(".")[2]

    def __getitem__(self, attribute: str) -> Any:
        if not isinstance(self.state, dict) or attribute not in self.state:
            raise UserError(f"the pickled {self.class_name} has no {attribute}: was it fitted?")
        return self.state[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.state.get(attribute, default) if isinstance(self.state, dict) else default


class _Array(list[Any]):
    """A NumPy array, as a flat list."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, dtype, _, data = state
        self[:] = data if isinstance(data, list) else _decode_array(data, dtype)


def _decode_array(data: bytes, dtype: PickledObject) -> list[Any]:
    type_code = dtype.arguments[0]
    if type_code[0] not in "biufU":
        raise ValueError(f"unsupported array dtype {type_code}")
    if type_code == "U0":  # an empty string
        return [""]
    array = np.frombuffer(data, np.dtype(type_code).newbyteorder(dtype.state[1]))
    # The float32 nearest to 0.1 is the category 0.1; converting it to a Python float would lose that.
    return list(array) if array.dtype == np.float32 else array.tolist()


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "builtins.bytes": lambda: b"",
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *_: {},
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _decode_array(data, dtype)[0],
    "numpy.core.numeric._frombuffer": lambda data, dtype, *_: _decode_array(data, dtype),
}
_STUBBED_GLOBALS = {
    *(f"builtins.{name}" for name in ("float", "getattr", "int", "str")),
    "fuxictr.features.FeatureMap",
    "fuxictr.preprocess.normalizer.Normalizer",
    "fuxictr.preprocess.tokenizer.Tokenizer",
    *(f"numpy.{name}" for name in ("dtype", "float32", "float64", "int32", "int64", "ndarray")),
    *(f"sklearn.preprocessing._data.{n}Scaler" for n in ("MaxAbs", "MinMax", "Robust", "Standard")),
    "sklearn.preprocessing._encoders.OrdinalEncoder",
    "sklearn.preprocessing._label.LabelEncoder",
}
_PROCESSOR_SUFFIX = "FeatureProcessor"  # FuxiCTR users define subclasses in their own modules


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        qualified_name = f"{module}.{name}"
        # Return a new object each time, because a pickle can set attributes on it.
        if qualified_name in _CONSTRUCTORS:
            return lambda *arguments: _CONSTRUCTORS[qualified_name](*arguments)
        if qualified_name in _STUBBED_GLOBALS or name.endswith(_PROCESSOR_SUFFIX):
            return type("PickledObject", (PickledObject,), {"qualified_name": qualified_name})
        raise PermissionError(qualified_name)


def read_pickle(path: Path) -> Any:
    """Load builtin values, with arrays as lists and allowlisted objects as `PickledObject`."""
    with path.open("rb") as file:
        try:
            return _RestrictedUnpickler(file).load()
        except PermissionError as error:
            raise UserError(
                f"{path} is rejected: loading it would execute {truncate_text(str(error))}."
                " Save only encoders, scalers, arrays, dicts and lists in it, with pickle.dump"
            ) from None
        except Exception as error:  # a corrupt file can raise almost any exception type
            raise UserError(f"{path} is corrupt, or was not written by pickle.dump") from error

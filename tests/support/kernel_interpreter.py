"""Running a JSON kernel as Python, with every memory access checked against its buffers.

The value rules stay compiled: only the range of the text that they receive is checked.
"""

import ctypes
import math
from types import FunctionType, SimpleNamespace

import numpy as np

from ctrserve.features import value_rules
from ctrserve.features.kernels import hashing
from ctrserve.features.kernels.intrinsics import jit_kernel
from ctrserve.features.readers import list_ops

_strtod = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_int64)(
    ("strtod", ctypes.CDLL(None))
)
_HASH, _TEXT, _SPLIT_TEXT, _INTEGER, _FLOAT, _BOOLEAN = range(6)


@jit_kernel
def _call_compiled(function, column, first, second, destination, number):
    """Python cannot call the internal functions. One kernel for all of them compiles fastest."""
    if function == _HASH:
        return hashing.hash_key(first, second, 0)
    if function == _TEXT:
        return value_rules.parse_text(column, first, second)
    if function == _SPLIT_TEXT:
        return list_ops.store_split_text(column, destination, first, second)
    if function == _INTEGER:
        return value_rules.parse_integer(column, first, second != 0)
    if function == _FLOAT:
        return value_rules.parse_float(column, number, second != 0)
    return value_rules.parse_boolean(column, first != 0)


class KernelInterpreter:
    """`instrument` is applied to each function. `plan` is any parse plan."""

    def __init__(self, plan, instrument=lambda function: function):
        self._instrument, self._buffers, self._namespaces = instrument, {}, {}
        any_column = SimpleNamespace(record=plan[0])

        def call(function, column, first=0, second=0, destination=0, number=0.0):
            arguments = int(first), int(second), int(destination), float(number)
            return _call_compiled(function, column.record, *arguments)

        def call_with_text(function, column, address, length, destination=0):
            self._access(address, length)
            return call(function, column, address, length, destination)

        def store_split_text(column, destination, address, length):
            self._access(destination, 8 * column.width)
            return call_with_text(_SPLIT_TEXT, column, address, length, destination)

        def store(size, address, value):
            self._access(address, size)[:] = int(value).to_bytes(size, "little", signed=size > 1)

        self._overrides = {
            "get_address": self._register_buffer,
            "load_u8": lambda address: self._access(address, 1)[0],
            "load_i64": lambda address: self._access(address, 8).cast("q")[0],
            "store_u8": lambda *arguments: store(1, *arguments),
            "store_i64": lambda *arguments: store(8, *arguments),
            "count_trailing_zeros": lambda value: (value & -value or 2**64).bit_length() - 1,
            "fma": math.fma,
            "strtod": _strtod,
            "hash_key": lambda address, size, _: call_with_text(_HASH, any_column, address, size),
            "parse_text": lambda *arguments: call_with_text(_TEXT, *arguments),
            "store_split_text": store_split_text,
            "parse_integer": lambda *arguments: call(_INTEGER, *arguments),
            "parse_float": lambda column, value, flag: call(_FLOAT, column, 0, flag, 0, value),
            "parse_boolean": lambda *arguments: call(_BOOLEAN, *arguments),
        }

    def interpret_kernel(self, kernel):
        """Return a Python function that replaces `kernel`."""
        function = self._get_namespace(kernel.py_func.__globals__)[kernel.py_func.__name__]

        def run_kernel(*arguments):
            self._buffers.clear()
            converted = list(map(_convert_records, arguments))
            with np.errstate(over="ignore"):
                result = function(*converted)
            if isinstance(converted[-1], list):  # the state
                (state,), (record,) = converted[-1], arguments[-1]
                for name in record.dtype.names:
                    record[name] = getattr(state, name)
            return tuple(map(int, result))

        return run_kernel

    def _get_namespace(self, module_globals):
        """Return a copy of a module's globals in which each compiled function is its Python source."""
        name = module_globals["__name__"]
        if name not in self._namespaces:
            namespace = self._namespaces[name] = module_globals | self._overrides
            for key, value in list(namespace.items()):
                source = getattr(value, "__dict__", {}).get("py_func")
                if source is None:
                    continue
                if source.__globals__ is module_globals:
                    namespace[key] = self._instrument(FunctionType(source.__code__, namespace))
                else:
                    namespace[key] = self._get_namespace(source.__globals__)[source.__name__]
        return self._namespaces[name]

    def _register_buffer(self, buffer):
        array = np.frombuffer(buffer, np.uint8) if len(buffer) else np.empty(0, np.uint8)
        address = array.ctypes.data
        self._buffers[address] = array.data
        return address

    def _access(self, address, size):
        for start, view in self._buffers.items():
            if size >= 0 and start <= address <= start + len(view) - size:
                return view[address - start : address - start + size]
        raise AssertionError(f"an access of {size} bytes at {address:#x} is out of bounds")


def _convert_records(argument):
    """Convert a record array to objects, since Python reads their attributes much faster."""
    if not (isinstance(argument, np.ndarray) and argument.dtype.names):
        return argument
    return [
        SimpleNamespace(dict(zip(argument.dtype.names, record.item(), strict=True)), record=record)
        for record in argument
    ]

"""Numba's configuration, and the LLVM intrinsics that the encoder's kernels use.

Kernels pass text as an address and a length, so the same code reads MessagePack and Arrow buffers.
The caller keeps each buffer alive for the duration of the call.
"""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

STACK_BUFFER_BYTES = 128


def compute_source_digest(directory: Path) -> str:
    """Return a digest of the Python files in `directory` and all its subdirectories."""
    sources = b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


_SOURCE_DIGEST = compute_source_digest(Path(__file__).parents[1])
# Kernels do not allocate, and disabling Numba's runtime also removes reference counting.
_JIT_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


class _UnspecializedDispatcher(CPUDispatcher):  # type: ignore[misc]
    """A dispatcher that compiles once; Numba's default specializes on each literal argument."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM IR that is optimized and compiled to machine code only as part of a kernel.

    Numba's default does both for every function, each time with all of its callees.
    """

    # Numba stores a function's environment in its machine code. Kernels use no environment.
    codegen = SimpleNamespace(set_env=lambda _name, _environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _LinkOnlyCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), "internal")


def jit_internal[F: Callable[..., Any]](function: F, *, forceinline: bool = False) -> F:
    """Compile a function that only kernels call."""
    options = {"nopython": True, "no_cpython_wrapper": True, "forceinline": forceinline}
    dispatcher = _UnspecializedDispatcher(
        function, targetoptions=_JIT_OPTIONS | options, pipeline_class=_LinkOnlyCompiler
    )
    return cast(F, dispatcher)


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Like `jit_internal`, but force inlining. Each call site adds to the compilation time."""
    return jit_internal(function, forceinline=True)


def jit_kernel[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Compile a function that Python calls, and cache it on disk if a cache directory is writable."""
    # Numba invalidates its cache only when the kernel's own file changes. The digest in the name,
    # which is part of the cache key, extends that to the files of its callees.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    compiled = numba.njit(**_JIT_OPTIONS | options)(function)
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return cast(F, compiled)


def jit_nogil_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `jit_kernel`, but release the GIL: the input may be a large request on a thread."""
    return jit_kernel(function, nogil=True)


def jit_callback[F: Callable[..., Any]](function: F) -> F:
    """Compile a function `(record, int, int) -> int` that kernels call through `call_callback`.

    Numba otherwise optimizes a callee, and generates its code, again for every kernel.
    """
    return jit_kernel(function, no_cfunc_wrapper=False)


@cache
def compile_callback(function: Any, record_dtype: Any) -> int:
    """Compile a `jit_callback` function, or load it from the disk cache, and return its address."""
    signature = types.int64(numba.from_dtype(record_dtype), types.int64, types.int64)
    function.compile(signature)
    result = function.overloads[signature.args]
    return int(types.CompileResultWAP(result).__wrapper_address__())


def _define_call_callback(
    _typing_context: Any, _address: Any, record: Any, _first: Any, _second: Any
) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(64), [argument.type for argument in args[1:]])
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])

    return types.int64(types.int64, record, types.int64, types.int64), emit_ir


call_callback: Callable[[int, Any, int, int], int] = intrinsic(_define_call_callback)


def _make_unary_intrinsic(signature: Any, emit_ir: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a one-argument intrinsic whose code is generated by `emit_ir(builder, argument)`."""

    def define_intrinsic(_typing_context: Any, _argument: Any) -> Any:
        return signature, lambda _context, builder, _signature, args: emit_ir(builder, args[0])

    return cast(Callable[[Any], Any], intrinsic(define_intrinsic))


def _make_load_intrinsic(
    bit_count: int, *, signed: bool = False, big_endian: bool = False
) -> Callable[[int], int]:
    def emit_ir(builder: Any, address: Any) -> Any:
        value = builder.load(builder.inttoptr(address, ir.IntType(bit_count).as_pointer()), align=1)
        if big_endian:
            value = builder.bswap(value)
        return (builder.sext if signed else builder.zext)(value, ir.IntType(64))

    return _make_unary_intrinsic(types.int64(types.int64), emit_ir)


load_u8, load_u32, load_i32, load_i64 = (
    _make_load_intrinsic(8),
    _make_load_intrinsic(32),
    _make_load_intrinsic(32, signed=True),
    _make_load_intrinsic(64),
)
load_big_u16, load_big_u32, load_big_i64 = (
    _make_load_intrinsic(n, big_endian=True) for n in (16, 32, 64)
)

count_trailing_zeros = _make_unary_intrinsic(
    types.int64(types.int64), lambda b, x: b.cttz(x, ir.IntType(1)(0))
)
float_bits = _make_unary_intrinsic(
    types.int64(types.float64), lambda b, x: b.bitcast(x, ir.IntType(64))
)
float_from_bits = _make_unary_intrinsic(
    types.float64(types.int64), lambda b, x: b.bitcast(x, ir.DoubleType())
)
float_from_bits32 = _make_unary_intrinsic(
    types.float64(types.int64),
    lambda b, x: b.fpext(b.bitcast(b.trunc(x, ir.IntType(32)), ir.FloatType()), ir.DoubleType()),
)


def _emit_prefetch(builder: Any, address: Any) -> Any:
    pointer, int32 = builder.inttoptr(address, ir.IntType(8).as_pointer()), ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    # The arguments select a read access, maximum locality and the data cache.
    builder.call(function, [pointer, int32(0), int32(3), int32(1)])
    return address


prefetch = _make_unary_intrinsic(types.int64(types.int64), _emit_prefetch)


def _make_store_intrinsic(bit_count: int) -> Callable[[int, Any], None]:
    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        integer_type = ir.IntType(bit_count)
        value = builder.trunc(args[1], integer_type)
        builder.store(value, builder.inttoptr(args[0], integer_type.as_pointer()), 1)

    def define_intrinsic(_typing_context: Any, _address: Any, _value: Any) -> Any:
        return types.void(types.int64, types.int64), emit_ir

    return cast(Callable[[int, Any], None], intrinsic(define_intrinsic))


store_u8, store_i64 = _make_store_intrinsic(8), _make_store_intrinsic(64)


def make_stack_allocator(byte_count: int) -> Any:
    """Return an intrinsic that gives the address of `byte_count` bytes in its caller's stack frame."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        buffer = cgutils.alloca_once(builder, ir.IntType(8), size=byte_count)
        return builder.ptrtoint(buffer, ir.IntType(64))

    return intrinsic(lambda _typing_context: (types.int64(), emit_ir))


def _define_get_address(_typing_context: Any, buffer: Any) -> Any:
    def emit_ir(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(buffer)(context, builder, args[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(buffer), emit_ir


def _define_get_record_address(_typing_context: Any, record: Any) -> Any:
    return types.int64(record), lambda _c, builder, _s, args: builder.ptrtoint(
        args[0], ir.IntType(64)
    )


get_record_address: Any = intrinsic(_define_get_record_address)
allocate_stack_buffer = make_stack_allocator(STACK_BUFFER_BYTES)
get_address: Any = intrinsic(_define_get_address)
strtod: Any = types.ExternalFunction("strtod", types.float64(types.int64, types.int64))
fma: Any = types.ExternalFunction("fma", types.float64(*[types.float64] * 3))

"""A numba type for 16 float32 values, with intrinsics in LLVM's portable vector instructions.

numba vectorises no loop that gathers scattered voxels, and keeps no sums in registers across rows. Vectors support +, -
and *. Arrays must be contiguous float32, and an `index` is a flat index. Kernels call an intrinsic without its first
parameter, `builder`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

SIMD_WIDTH = 16
SimdVector = Any
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), SIMD_WIDTH)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("SimdVector")


register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, _FLOATS))


def _define_intrinsic(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator for a function that emits LLVM code from a builder and values, with arrays as pointers."""

    def declare(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            arguments = zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
            values = [
                context.make_array(type_)(context, builder, value).data if isinstance(type_, types.Array) else value
                for type_, value in arguments
            ]
            return emit(builder, *values)

        def infer_signature(_: Any, *argument_types: Any) -> Any:
            return result(types.StarArgTuple.from_types(argument_types)), generate

        return intrinsic(infer_signature)

    return declare


def _get_pointer(builder: Any, array: Any, index: Any, type_: Any = _FLOATS) -> Any:
    return builder.bitcast(builder.gep(array, [index]), type_.as_pointer())


def _emit_shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(order))


def _emit_broadcast(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, SIMD_WIDTH)(None), value, _I32(0))
    return _emit_shuffle(builder, one, one, [0] * SIMD_WIDTH)


@_define_intrinsic(_VECTOR)
def fill_simd(builder: Any, value: Any) -> Any:
    """Return a vector whose elements all equal `value`."""
    return _emit_broadcast(builder, value)


@_define_intrinsic(_VECTOR)
def load_simd(builder: Any, array: Any, index: Any) -> Any:
    """Return the vector that starts at `index`, without a bounds check."""
    return builder.load(_get_pointer(builder, array, index), align=4)


@_define_intrinsic(_VECTOR)
def load_simd_bounded(builder: Any, array: Any, size: Any, index: Any) -> Any:
    """Return the vector that starts at `index`, with NaN for the elements outside `range(size)`."""
    result, last = cgutils.alloca_once(builder, _FLOATS), builder.sub(size, _I64(SIMD_WIDTH))
    is_inside = builder.and_(builder.icmp_signed(">=", index, _I64(0)), builder.icmp_signed("<=", index, last))
    with builder.if_else(is_inside, likely=True) as (inside, clipped):
        with inside:
            builder.store(builder.load(_get_pointer(builder, array, index), align=4), result)
        with clipped:
            builder.store(_FLOATS([math.nan] * SIMD_WIDTH), result)
            with cgutils.for_range(builder, _I64(SIMD_WIDTH)) as loop:
                element = builder.add(index, loop.index)
                with builder.if_then(builder.icmp_unsigned("<", element, size)):
                    value = builder.load(builder.gep(array, [element]))
                    builder.store(builder.insert_element(builder.load(result), value, loop.index), result)
    return builder.load(result)


@_define_intrinsic(types.boolean)
def has_non_nan(builder: Any, values: Any) -> Any:
    """Return whether any element is not NaN."""
    is_number = builder.bitcast(builder.fcmp_ordered("==", values, values), ir.IntType(SIMD_WIDTH))
    return builder.icmp_unsigned("!=", is_number, is_number.type(0))


@_define_intrinsic(types.void)
def store_simd(builder: Any, array: Any, index: Any, values: Any) -> None:
    """Write a vector at `index`, without a bounds check."""
    builder.store(values, _get_pointer(builder, array, index), align=4)


@_define_intrinsic(_VECTOR)
def select_non_nan(builder: Any, test: Any, then: Any, otherwise: Any) -> Any:
    """Return, per element, `otherwise` where `test` is NaN, else `then`."""
    return builder.select(builder.fcmp_ordered("==", test, test), then, otherwise)


@_define_intrinsic(types.UniTuple(_VECTOR, 2))
def gather_pairs(builder: Any, array: Any, offset: Any, indices: Any, first: Any) -> Any:
    """Return two vectors: the values at `offset + indices[first:]` (uint64), and their successors in `array`."""
    start, pairs = builder.gep(array, [offset]), ir.VectorType(_I64, SIMD_WIDTH)(None)
    for lane in range(SIMD_WIDTH):
        index = builder.load(builder.gep(indices, [builder.add(first, _I64(lane))]))
        pair = builder.load(_get_pointer(builder, start, index, _I64), align=4)
        pairs = builder.insert_element(pairs, pair, _I32(lane))
    both = builder.bitcast(pairs, ir.VectorType(ir.FloatType(), 2 * SIMD_WIDTH))
    sides = [_emit_shuffle(builder, both, both, list(range(side, 2 * SIMD_WIDTH, 2))) for side in (0, 1)]
    return cgutils.pack_array(builder, sides)


@_define_intrinsic(types.void)
def prefetch(builder: Any, array: Any, index: Any) -> None:
    """Prefetch the cache line of `index`. An index outside the array has no effect."""
    address = _get_pointer(builder, array, index, ir.IntType(8))
    type_ = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    hint = cgutils.get_or_insert_function(builder.module, type_, "llvm.prefetch.p0")
    builder.call(hint, [address, _I32(0), _I32(3), _I32(1)])  # to read, into every cache, as data


@_define_intrinsic(types.void)
def transpose_simd(builder: Any, source: Any, start: Any, step: Any, out: Any, index: Any, out_step: Any) -> None:
    """Transpose a 16 x 16 block whose rows are `step` apart in `source` and `out_step` apart in `out`."""
    starts = [builder.add(start, builder.mul(step, _I64(row))) for row in range(SIMD_WIDTH)]
    rows = [builder.load(_get_pointer(builder, source, row_start), align=4) for row_start in starts]
    half = SIMD_WIDTH // 2
    orders = [[first + i // 2 + SIMD_WIDTH * (i % 2) for i in range(SIMD_WIDTH)] for first in (0, half)]
    for _ in range(half.bit_length()):
        rows = [_emit_shuffle(builder, rows[i], rows[i + half], order) for i in range(half) for order in orders]
    for row, values in enumerate(rows):
        builder.store(values, _get_pointer(builder, out, builder.add(index, builder.mul(out_step, _I64(row)))), align=4)


def _register_operator(operation: Any, name: str) -> None:
    instruction = _define_intrinsic(_VECTOR)(lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"]))
    overload(operation)(lambda a, b: (lambda a, b: instruction(a, b)) if a == b == _VECTOR else None)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")

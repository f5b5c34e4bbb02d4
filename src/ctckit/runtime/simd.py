"""Explicit SIMD vectors for Numba kernels.

A vector has `LANES` lanes of any element type and takes Python's operators. A scalar operand is cast to the
element type and broadcast, so literals never widen float32. Comparisons give masks. The auto-vectoriser is
not relied on: it leaves half of each register unused on Intel's AVX-512 processors.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ctckit.runtime.target import LANES

Vector = Any  # how kernels annotate a value of VectorType
I32 = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        self.is_float = isinstance(element, types.Float)
        super().__init__(f"Vector({element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


MASK = VectorType(types.boolean)


def integers_like(vector: VectorType) -> VectorType:
    return VectorType(types.int64 if vector.element.bitwidth == 64 else types.int32)


def type_suffix(kind: Any) -> str:
    """How LLVM spells a type in the name of an overloaded intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return kind.intrinsic_name


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    order = list(order)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), order))


def broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def _first_vector(kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    element = _first_vector(kinds).element
    return [
        value if isinstance(kind, VectorType) else broadcast(builder, context.cast(builder, value, kind, element))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define_operator(symbols: list[Any], emit: Callable[..., Any], gives_mask: bool = False) -> None:
    def typer(left: Any, right: Any) -> Any:
        vector = _first_vector((left, right))
        if vector is None or any(k != vector and not isinstance(k, types.Number) for k in (left, right)):
            return None
        return MASK if gives_mask else vector

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _as_vectors(context, builder, signature.args, values)
        return emit(builder, _first_vector(signature.args).is_float, *operands)

    for symbol in symbols:
        type_callable(symbol)(lambda context: typer)
        for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(symbol, *pair)(lower)


def _instruction(for_floats: str, for_integers: str) -> Callable[..., Any]:
    return lambda builder, is_float, a, b: getattr(builder, for_floats if is_float else for_integers)(a, b)


def _comparison(relation: str) -> Callable[..., Any]:
    def emit(builder: Any, is_float: bool, left: Any, right: Any) -> Any:
        if not is_float:
            return builder.icmp_signed(relation, left, right)
        return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(relation, left, right)

    return emit


_define_operator([operator.add, operator.iadd], _instruction("fadd", "add"))
_define_operator([operator.sub, operator.isub], _instruction("fsub", "sub"))
_define_operator([operator.mul, operator.imul], _instruction("fmul", "mul"))
_define_operator([operator.truediv], _instruction("fdiv", "sdiv"))
_define_operator([operator.and_], _instruction("and_", "and_"))
_define_operator([operator.gt], _comparison(">"), gives_mask=True)
_define_operator([operator.lt], _comparison("<"), gives_mask=True)
_define_operator([operator.eq], _comparison("=="), gives_mask=True)
_define_operator([operator.ne], _comparison("!="), gives_mask=True)


def _emit_max(builder: Any, is_float: bool, left: Any, right: Any) -> Any:
    return builder.select(_comparison(">")(builder, is_float, left, right), left, right)


def _emit_min(builder: Any, is_float: bool, left: Any, right: Any) -> Any:
    return builder.select(_comparison("<")(builder, is_float, left, right), left, right)


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> Any:
    vector = _first_vector(kinds)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, vector.is_float, *_as_vectors(context, builder, signature.args, values))

    return vector(*kinds), lower


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.{type_suffix(a.type)}", a.type, a, b, c)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """`left if left > right else right`: a NaN on the left is dropped, one on the right is kept."""
    return _lanewise(_emit_max, left, right)


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    return _lanewise(_emit_min, left, right)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(lambda builder, _, *operands: emit_fma(builder, *operands), a, b, c)


@intrinsic
def full_like(_: Any, like: Any, scalar: Any) -> Any:
    return _lanewise(lambda builder, _, like, filled: filled, like, scalar)


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *_as_vectors(context, builder, signature.args[1:], values[1:]))

    return _first_vector((chosen, otherwise))(mask, chosen, otherwise), lower


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), lower


@intrinsic
def lane_bits(_: Any, mask: Any) -> Any:
    """Bit i is lane i."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), lower


def _reduction(vector: VectorType, emit: Callable[..., Any]) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0]
        while (half := value.type.count // 2) > 0:
            low, high = (shuffle(builder, value, value, range(i, i + half)) for i in (0, half))
            value = emit(builder, vector.is_float, low, high)
        return builder.extract_element(value, I32(0))

    return vector.element(vector), lower


@intrinsic
def sum_of_lanes(_: Any, vector: Any) -> Any:
    return _reduction(vector, _instruction("fadd", "add"))


@intrinsic
def max_of_lanes(_: Any, vector: Any) -> Any:
    return _reduction(vector, _emit_max)


@intrinsic
def min_of_lanes(_: Any, vector: Any) -> Any:
    return _reduction(vector, _emit_min)


@intrinsic
def shift_up(_: Any, below: Any, vector: Any) -> Any:
    """Each lane takes its lower neighbour; lane 0 takes the last lane of `below`."""
    order = range(LANES - 1, 2 * LANES - 1)
    return vector(below, vector), lambda context, builder, _, values: shuffle(builder, values[0], values[1], order)


@intrinsic
def shift_down(_: Any, vector: Any, above: Any) -> Any:
    """Each lane takes its upper neighbour; the last lane takes lane 0 of `above`."""
    order = range(1, LANES + 1)
    return vector(vector, above), lambda context, builder, _, values: shuffle(builder, values[0], values[1], order)


@intrinsic
def lane_numbers(_: Any, like: Any) -> Any:
    """0, 1, 2, ... as integers of the width of `like`'s elements."""
    result = integers_like(like)
    return result(like), lambda context, *_: context.get_value_type(result)(list(range(LANES)))


@intrinsic
def is_double(_: Any, vector: Any) -> Any:
    """A constant, so a branch on it costs nothing."""
    return types.boolean(vector), lambda *_: ir.IntType(1)(vector.element.bitwidth == 64)


@intrinsic
def bits_of(_: Any, vector: Any) -> Any:
    result = integers_like(vector)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(vector), lower


def _float_layout(vector: VectorType) -> tuple[int, int]:
    """The width of the fraction and the bias of the exponent."""
    return (52, 1023) if vector.element.bitwidth == 64 else (23, 127)


@intrinsic
def times_power_of_two(_: Any, vector: Any, power: Any) -> Any:
    """Adds to the exponent field. The operand and the result must both be normal numbers."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, shift = values
        field = builder.shl(shift, shift.type([_float_layout(vector)[0]] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(value, shift.type), field), value.type)

    return vector(vector, power), lower


@intrinsic
def exponent_of(_: Any, vector: Any) -> Any:
    """floor(log2(x)) of positive normal numbers."""
    result = integers_like(vector)
    fraction_bits, bias = _float_layout(vector)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integers = context.get_value_type(result)
        field = builder.lshr(builder.bitcast(values[0], integers), integers([fraction_bits] * LANES))
        return builder.sub(field, integers([bias] * LANES))

    return result(vector), lower

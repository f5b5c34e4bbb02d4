"""Explicit SIMD vectors for Numba kernels.

A vector has `LANES` lanes of any element type and takes Python's operators. A scalar operand is cast to the
element type and broadcast, so literals never widen float32. Comparisons give masks. The auto-vectoriser is
not relied on: it leaves half of each register unused on Intel's AVX-512 processors.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ctckit.runtime.compiler import BaseContext, Context, DataModelManager, Intrinsic, Signature, Values, declared
from ctckit.runtime.target import LANES

Vector: TypeAlias = Any  # how kernels annotate a value of VectorType
I32 = ir.IntType(32)


class VectorType(types.Type):
    """Numba's type of a vector of LANES elements."""

    def __init__(self, element: types.Number) -> None:
        self.element = element
        self.is_float = isinstance(element, types.Float)
        super().__init__(f"Vector({element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """Tells Numba that a vector is an LLVM vector of `LANES` elements."""

    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


MASK = VectorType(types.boolean)


def integers_like(vector: VectorType) -> VectorType:
    """Returns the type of a vector of integers that are as wide as this one's elements."""
    return VectorType(types.int64 if vector.element.bitwidth == 64 else types.int32)


def type_suffix(kind: ir.Type) -> str:
    """Returns how LLVM spells a type in the name of an overloaded intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return kind.intrinsic_name


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emits a call of one of LLVM's own intrinsics."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(declared(builder, name, signature), arguments)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: Iterable[int]) -> ir.Value:
    """Picks lanes from two vectors, whose lanes are numbered end to end."""
    order = list(order)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), order))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def _first_vector(kinds: Iterable[types.Type]) -> Any:
    """Returns the first of these types that is a vector's, or None."""
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _as_vectors(
    context: BaseContext, builder: ir.IRBuilder, kinds: Iterable[types.Type], values: Values
) -> list[ir.Value]:
    """Returns the operands, with each scalar cast to the vectors' element type and broadcast."""
    element = _first_vector(kinds).element
    vectors = []
    for kind, value in zip(kinds, values, strict=True):
        if not isinstance(kind, VectorType):
            value = broadcast(builder, context.cast(builder, value, kind, element))
        vectors.append(value)
    return vectors


def _define_operator(symbols: list[Callable], emit: Callable[..., ir.Value], gives_mask: bool = False) -> None:
    """Teaches Numba a binary operator on two like vectors, or on a vector and a number."""

    def typer(left: types.Type, right: types.Type) -> VectorType | None:
        vector = _first_vector((left, right))
        if vector is None or any(kind != vector and not isinstance(kind, types.Number) for kind in (left, right)):
            return None
        return MASK if gives_mask else vector

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        operands = _as_vectors(context, builder, signature.args, values)
        return emit(builder, _first_vector(signature.args).is_float, *operands)

    for symbol in symbols:
        type_callable(symbol)(lambda context: typer)
        for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(symbol, *pair)(lower)


def _instruction(for_floats: str, for_integers: str) -> Callable[..., ir.Value]:
    """Returns a function that emits whichever of the builder's two instructions suits the operands."""

    def emit(builder: ir.IRBuilder, is_float: bool, left: ir.Value, right: ir.Value) -> ir.Value:
        instruction = getattr(builder, for_floats if is_float else for_integers)
        return instruction(left, right)

    return emit


def _comparison(relation: str) -> Callable[..., ir.Value]:
    """Returns a function that emits that comparison. As in Python, NaN satisfies only `!=`."""

    def emit(builder: ir.IRBuilder, is_float: bool, left: ir.Value, right: ir.Value) -> ir.Value:
        if not is_float:
            return builder.icmp_signed(relation, left, right)
        if relation == "!=":
            return builder.fcmp_unordered(relation, left, right)
        return builder.fcmp_ordered(relation, left, right)

    return emit


_define_operator([operator.add, operator.iadd], _instruction("fadd", "add"))
_define_operator([operator.sub, operator.isub], _instruction("fsub", "sub"))
_define_operator([operator.mul, operator.imul], _instruction("fmul", "mul"))
_define_operator([operator.truediv], _instruction("fdiv", "sdiv"))
_define_operator([operator.and_], _instruction("and_", "and_"))
_define_operator([operator.xor], _instruction("xor", "xor"))
_define_operator([operator.rshift], _instruction("lshr", "lshr"))  # shifts zeros in
_define_operator([operator.gt], _comparison(">"), gives_mask=True)
_define_operator([operator.lt], _comparison("<"), gives_mask=True)
_define_operator([operator.eq], _comparison("=="), gives_mask=True)
_define_operator([operator.ne], _comparison("!="), gives_mask=True)


def _emit_max(builder: ir.IRBuilder, is_float: bool, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(_comparison(">")(builder, is_float, left, right), left, right)


def _emit_min(builder: ir.IRBuilder, is_float: bool, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(_comparison("<")(builder, is_float, left, right), left, right)


def _lanewise(emit: Callable[..., ir.Value], *kinds: types.Type) -> Intrinsic:
    """Returns an intrinsic that works on each lane, for operands of which at least one is a vector."""
    vector = _first_vector(kinds)

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return emit(builder, vector.is_float, *_as_vectors(context, builder, signature.args, values))

    return vector(*kinds), lower


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call_llvm(builder, f"llvm.fmuladd.{type_suffix(a.type)}", a.type, a, b, c)


@intrinsic
def maximum(_: Context, left: types.Type, right: types.Type) -> Intrinsic:
    """Returns `left if left > right else right`: a NaN on the left is dropped, one on the right is kept."""
    return _lanewise(_emit_max, left, right)


@intrinsic
def minimum(_: Context, left: types.Type, right: types.Type) -> Intrinsic:
    """Returns `left if left < right else right`, and treats NaN as `maximum` does."""
    return _lanewise(_emit_min, left, right)


@intrinsic
def fma(_: Context, a: types.Type, b: types.Type, c: types.Type) -> Intrinsic:
    """Returns `a * b + c`, rounded once where the processor can."""
    return _lanewise(lambda builder, _, *operands: emit_fma(builder, *operands), a, b, c)


@intrinsic
def full_like(_: Context, like: VectorType, scalar: types.Type) -> Intrinsic:
    """Returns a vector of the type of `like`, with `scalar` in every lane."""
    return _lanewise(lambda builder, _, like, filled: filled, like, scalar)


@intrinsic
def where(_: Context, mask: VectorType, chosen: types.Type, otherwise: types.Type) -> Intrinsic:
    """Returns `chosen` in the lanes of the mask, and `otherwise` in the rest. One of the two may be a scalar."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        condition, *choices = values
        _, *kinds = signature.args
        return builder.select(condition, *_as_vectors(context, builder, kinds, choices))

    return _first_vector((chosen, otherwise))(mask, chosen, otherwise), lower


@intrinsic
def any_lane(_: Context, mask: VectorType) -> Intrinsic:
    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        bits = builder.bitcast(values[0], ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), lower


@intrinsic
def lane_bits(_: Context, mask: VectorType) -> Intrinsic:
    """Returns a mask as an integer, whose bit i is lane i."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return builder.zext(builder.bitcast(values[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), lower


def _reduction(vector: VectorType, emit: Callable[..., ir.Value]) -> Intrinsic:
    """Returns an intrinsic that combines a vector's two halves until one lane is left."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        value = values[0]
        while value.type.count > 1:
            half = value.type.count // 2
            low = shuffle(builder, value, value, range(half))
            high = shuffle(builder, value, value, range(half, 2 * half))
            value = emit(builder, vector.is_float, low, high)
        return builder.extract_element(value, I32(0))

    return vector.element(vector), lower


@intrinsic
def sum_of_lanes(_: Context, vector: VectorType) -> Intrinsic:
    return _reduction(vector, _instruction("fadd", "add"))


@intrinsic
def max_of_lanes(_: Context, vector: VectorType) -> Intrinsic:
    return _reduction(vector, _emit_max)


@intrinsic
def min_of_lanes(_: Context, vector: VectorType) -> Intrinsic:
    return _reduction(vector, _emit_min)


@intrinsic
def shift_up(_: Context, below: VectorType, vector: VectorType) -> Intrinsic:
    """Moves each value up one lane. Lane 0 takes the last lane of `below`."""
    order = range(LANES - 1, 2 * LANES - 1)
    return vector(below, vector), lambda context, builder, _, values: shuffle(builder, values[0], values[1], order)


@intrinsic
def shift_down(_: Context, vector: VectorType, above: VectorType) -> Intrinsic:
    """Moves each value down one lane. The last lane takes lane 0 of `above`."""
    order = range(1, LANES + 1)
    return vector(vector, above), lambda context, builder, _, values: shuffle(builder, values[0], values[1], order)


@intrinsic
def lane_numbers(_: Context, like: VectorType) -> Intrinsic:
    """Returns 0, 1, 2, ... as integers of the width of `like`'s elements."""
    result = integers_like(like)
    return result(like), lambda context, *_: context.get_value_type(result)(list(range(LANES)))


@intrinsic
def is_double(_: Context, vector: VectorType) -> Intrinsic:
    """Says whether it is float64. That is a constant, so a branch on it costs nothing."""
    return types.boolean(vector), lambda *_: ir.IntType(1)(vector.element.bitwidth == 64)


@intrinsic
def bits_of(_: Context, vector: VectorType) -> Intrinsic:
    """Returns the same bits as integers of the same width."""
    result = integers_like(vector)

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(vector), lower


def _float_layout(vector: VectorType) -> tuple[int, int]:
    """Returns the width of the fraction and the bias of the exponent."""
    return (52, 1023) if vector.element.bitwidth == 64 else (23, 127)


@intrinsic
def times_power_of_two(_: Context, vector: VectorType, power: VectorType) -> Intrinsic:
    """Returns `vector * 2**power`, by adding to the exponent field. The operand and the result must be normal."""
    fraction_bits, _bias = _float_layout(vector)

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        value, shift = values
        field = builder.shl(shift, shift.type([fraction_bits] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(value, shift.type), field), value.type)

    return vector(vector, power), lower


@intrinsic
def exponent_of(_: Context, vector: VectorType) -> Intrinsic:
    """Returns floor(log2(x)) of positive normal numbers."""
    result = integers_like(vector)
    fraction_bits, bias = _float_layout(vector)

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        integers = context.get_value_type(result)
        field = builder.lshr(builder.bitcast(values[0], integers), integers([fraction_bits] * LANES))
        return builder.sub(field, integers([bias] * LANES))

    return result(vector), lower

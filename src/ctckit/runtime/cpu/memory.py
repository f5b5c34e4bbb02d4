"""Typed pointers for Numba kernels, with scalar and vector access.

`pointer + n` moves by elements and `pointer[i]` reads or writes one. float16 and bfloat16 are widened to
float32 by every read, and rounded to nearest even by every write. Nothing needs more than element alignment.
"""

import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ctckit.runtime import target
from ctckit.runtime.compiler import I64, BaseContext, Context, DataModelManager, Intrinsic, Signature, Values
from ctckit.runtime.cpu.simd import I32, VectorType, broadcast, call_llvm, shuffle, type_suffix
from ctckit.runtime.target import LANES

Typer = Callable[..., types.Type | None]  # from an operator's operands to its result's type; None if they do not fit
_BYTE_POINTER = ir.IntType(8).as_pointer()


class PointerType(types.Type):
    """Numba's type of a pointer. Memory holds `stored` values, and a kernel sees them as `element`."""

    def __init__(self, dtype: str) -> None:
        self.stored_as = dtype
        self.is_half = dtype in ("float16", "bfloat16")
        self.element = types.float32 if self.is_half else getattr(types, dtype)
        self.stored = types.uint16 if self.is_half else self.element
        super().__init__(f"Pointer({dtype})")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    """Tells Numba that a pointer is a bare LLVM pointer to its elements."""

    def __init__(self, manager: DataModelManager, pointer: PointerType) -> None:
        super().__init__(manager, pointer, manager.lookup(pointer.stored).get_value_type().as_pointer())


def _shaped_like(value: ir.Value, element: ir.Type) -> ir.Type:
    """Returns the type of a vector of `element` if the value is a vector, and else `element` itself."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _constant(kind: ir.Type, number: float) -> ir.Value:
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def _widen(builder: ir.IRBuilder, pointer: PointerType, raw: ir.Value) -> ir.Value:
    """Emits the conversion of what was read through the pointer, a scalar or a vector, to its element type."""
    if not pointer.is_half:
        return raw
    floats = _shaped_like(raw, ir.FloatType())
    words = _shaped_like(raw, I32)
    if pointer.stored_as == "float16" and target.CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(raw, _shaped_like(raw, ir.HalfType())), floats)
    bits = builder.shl(builder.zext(raw, words), _constant(words, 16))
    if pointer.stored_as == "bfloat16":
        return builder.bitcast(bits, floats)

    # float16's fields move to float32's places, and a product makes up for the two exponents' different biases.
    sign = builder.and_(bits, _constant(words, -(2**31)))
    size = builder.lshr(builder.xor(bits, sign), _constant(words, 3))
    scaled = builder.fmul(builder.bitcast(size, floats), _constant(floats, 2.0**112))
    finite = builder.bitcast(scaled, words)
    is_inf_or_nan = builder.icmp_unsigned(">=", size, _constant(words, 0x7C00 << 13))
    inf_or_nan = builder.or_(size, _constant(words, 0x7F800000))
    size = builder.select(is_inf_or_nan, inf_or_nan, finite)
    return builder.bitcast(builder.or_(size, sign), floats)


def _narrow(builder: ir.IRBuilder, pointer: PointerType, value: ir.Value) -> ir.Value:
    """Emits the conversion of a scalar or a vector to what the pointer stores."""
    if not pointer.is_half:
        return value
    halves = _shaped_like(value, ir.IntType(16))
    words = _shaped_like(value, I32)
    if pointer.stored_as == "float16" and target.CONVERTS_HALVES:
        return builder.bitcast(builder.fptrunc(value, _shaped_like(value, ir.HalfType())), halves)

    def word(number: int) -> ir.Value:
        return _constant(words, number)

    def drop_bits(bits: ir.Value, count: int) -> ir.Value:
        """Shifts right, and rounds to nearest even."""
        odd = builder.and_(builder.lshr(bits, word(count)), word(1))
        nearly_half_more = builder.add(bits, word(2 ** (count - 1) - 1))
        return builder.lshr(builder.add(nearly_half_more, odd), word(count))

    bits = builder.bitcast(value, words)
    if pointer.stored_as == "bfloat16":
        rounded = drop_bits(bits, 16)
    else:
        size = builder.and_(bits, word(0x7FFFFFFF))
        normal = drop_bits(builder.sub(size, word(112 << 23)), 13)
        # Adding 0.5 leaves a subnormal's digits, rounded, at the end of the fraction.
        shifted = builder.fadd(builder.bitcast(size, value.type), _constant(value.type, 0.5))
        subnormal = builder.sub(builder.bitcast(shifted, words), word(126 << 23))
        is_subnormal = builder.icmp_unsigned("<", size, word(113 << 23))
        rounded = builder.select(is_subnormal, subnormal, normal)
        overflows = builder.icmp_unsigned(">=", size, word(143 << 23))
        rounded = builder.select(overflows, word(0x7C00), rounded)
        sign = builder.lshr(builder.xor(bits, size), word(16))
        rounded = builder.or_(rounded, sign)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, word(0x7FFF), rounded), halves)


def emit_offset(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """Emits `pointer + index`, for an operator whose first two operands are those."""
    pointer, index, *_ = values
    _, index_type, *_ = signature.args
    return builder.gep(pointer, [context.cast(builder, index, index_type, types.int64)])


def _indexed(pointer: types.Type, index: types.Type) -> bool:
    return isinstance(pointer, PointerType) and isinstance(index, types.Integer)


@type_callable(operator.add)
def _type_of_sum(_: Context) -> Typer:
    return lambda pointer, index: pointer if _indexed(pointer, index) else None


@type_callable(operator.getitem)
def _type_of_item(_: Context) -> Typer:
    return lambda pointer, index: pointer.element if _indexed(pointer, index) else None


@type_callable(operator.setitem)
def _type_of_assignment(_: Context) -> Typer:
    return lambda pointer, index, value: types.none if _indexed(pointer, index) else None


lower_builtin(operator.add, PointerType, types.Integer)(emit_offset)


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _get(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    pointer, _ = signature.args
    raw = builder.load(emit_offset(context, builder, signature, values))
    return _widen(builder, pointer, raw)


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _set(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    pointer, _, value_type = signature.args
    _, _, value = values
    value = context.cast(builder, value, value_type, pointer.element)
    builder.store(_narrow(builder, pointer, value), emit_offset(context, builder, signature, values))
    return context.get_dummy_value()


def _vector_pointer(context: BaseContext, builder: ir.IRBuilder, pointer: PointerType, address: ir.Value) -> ir.Value:
    return builder.bitcast(address, ir.VectorType(context.get_value_type(pointer.stored), LANES).as_pointer())


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Emits the mask of the first `count` lanes."""
    numbers = ir.VectorType(I32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, I32)))


@intrinsic
def load(_: Context, pointer: PointerType) -> Intrinsic:
    """Reads a vector."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        raw = builder.load(_vector_pointer(context, builder, pointer, values[0]), align=1)
        return _widen(builder, pointer, raw)

    return VectorType(pointer.element)(pointer), lower


@intrinsic
def store(_: Context, pointer: PointerType, vector: VectorType) -> Intrinsic:
    """Writes a vector."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        start, content = values
        address = _vector_pointer(context, builder, pointer, start)
        builder.store(_narrow(builder, pointer, content), address, align=1)

    return types.none(pointer, VectorType(pointer.element)), lower


def _masked_load(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value) -> ir.Value:
    kind = address.type.pointee
    return call_llvm(builder, f"llvm.masked.load.{type_suffix(kind)}.p0", kind, address, I32(1), mask, kind(None))


@intrinsic
def load_first(_: Context, pointer: PointerType, count: types.Type, fill: types.Type) -> Intrinsic:
    """Reads `count` lanes at most, and no memory beyond them; the others hold `fill`."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        start, count, fill = values
        mask = _first_lanes(builder, count)
        raw = _masked_load(builder, _vector_pointer(context, builder, pointer, start), mask)
        return builder.select(mask, _widen(builder, pointer, raw), broadcast(builder, fill))

    return VectorType(pointer.element)(pointer, types.int64, pointer.element), lower


@intrinsic
def store_first(_: Context, pointer: PointerType, count: types.Type, vector: VectorType) -> Intrinsic:
    """Writes `count` lanes at most."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        start, count, content = values
        address = _vector_pointer(context, builder, pointer, start)
        raw = _narrow(builder, pointer, content)
        # A masked store is microcoded on AMD processors, so whole vectors avoid it.
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES))) as (whole, part):
            with whole:
                builder.store(raw, address, align=1)
            with part:
                name = f"llvm.masked.store.{type_suffix(raw.type)}.p0"
                call_llvm(builder, name, ir.VoidType(), raw, address, I32(1), _first_lanes(builder, count))

    return types.none(pointer, types.int64, VectorType(pointer.element)), lower


def _swap_row_and_lane(builder: ir.IRBuilder, rows: list[ir.Value], bit: int) -> list[ir.Value]:
    """Moves each value of a square to where that bit of its row's number and of its lane's have changed places."""
    low_order = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
    high_order = [lane + bit for lane in low_order]
    swapped = []
    for row in range(LANES):
        order = high_order if row & bit else low_order
        swapped.append(shuffle(builder, rows[row & ~bit], rows[row | bit], order))
    return swapped


@intrinsic
def transpose(
    _: Context,
    to: PointerType,
    to_stride: types.Type,
    source: PointerType,
    stride: types.Type,
    rows: types.Type,
    columns: types.Type,
) -> Intrinsic:
    """Transposes a square of LANES, of which the source has `rows` and `columns`.

    Its last row stands in for the missing ones, and missing columns are zeros.
    """

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        def vector_at(start: ir.Value, row: ir.Value, stride: ir.Value) -> ir.Value:
            return _vector_pointer(context, builder, to, builder.gep(start, [builder.mul(row, stride)]))

        target, target_stride, origin, origin_stride, rows, columns = values
        mask = _first_lanes(builder, columns)
        last = builder.sub(rows, I64(1))
        vectors = []
        for row in map(I64, range(LANES)):
            row = builder.select(builder.icmp_signed("<", row, last), row, last)
            vectors.append(_masked_load(builder, vector_at(origin, row, origin_stride), mask))
        for power in range(LANES.bit_length() - 1):
            vectors = _swap_row_and_lane(builder, vectors, bit=1 << power)
        for index, vector in enumerate(vectors):
            builder.store(vector, vector_at(target, I64(index), target_stride), align=1)

    return types.none(to, types.int64, to, types.int64, types.int64, types.int64), lower


@intrinsic
def gather(_: Context, pointer: PointerType, indices: PointerType) -> Intrinsic:
    """Returns `pointer[indices[lane]]` in each lane."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        raw = ir.VectorType(context.get_value_type(pointer.stored), LANES)(ir.Undefined)
        start, indices = values
        for lane in range(LANES):
            index = builder.load(builder.gep(indices, [I32(lane)]))
            element = builder.load(builder.gep(start, [index]))
            raw = builder.insert_element(raw, element, I32(lane))
        return _widen(builder, pointer, raw)

    return VectorType(pointer.element)(pointer, indices), lower


@intrinsic
def splat(_: Context, pointer: PointerType, scalar: types.Type) -> Intrinsic:
    """Returns `scalar` in every lane of the kind of vector that `pointer` loads."""
    signature = VectorType(pointer.element)(pointer, pointer.element)
    return signature, lambda context, builder, _, values: broadcast(builder, values[1])


def _recast(pointer: PointerType, dtype: str) -> Intrinsic:
    """Returns an intrinsic that gives the same address as a pointer to `dtype`."""
    result = PointerType(dtype)

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(pointer), lower


@intrinsic
def as_integers(_: Context, pointer: PointerType) -> Intrinsic:
    """Returns the same memory as integers of the same width."""
    return _recast(pointer, f"int{pointer.stored.bitwidth}")


@intrinsic
def as_words(_: Context, pointer: PointerType) -> Intrinsic:
    """Returns the same memory as int64."""
    return _recast(pointer, "int64")


@intrinsic
def as_float32(_: Context, pointer: PointerType) -> Intrinsic:
    """Returns the same memory as float32."""
    return _recast(pointer, "float32")


@intrinsic
def as_bfloat16(_: Context, pointer: PointerType) -> Intrinsic:
    """Returns the same memory as bfloat16."""
    return _recast(pointer, "bfloat16")


@intrinsic
def at_address(_: Context, like: PointerType, address: types.Type) -> Intrinsic:
    """Makes a pointer of the same type as `like` from an integer."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return builder.inttoptr(values[1], values[0].type)

    return like(like, types.int64), lower


@intrinsic
def is_null(_: Context, pointer: PointerType) -> Intrinsic:
    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return builder.icmp_unsigned("==", builder.ptrtoint(values[0], I64), I64(0))

    return types.boolean(pointer), lower


@intrinsic
def count_up(_: Context, counter: PointerType) -> Intrinsic:
    """Adds 1 and returns the old count. The caller then sees all that the threads which counted before had written."""
    return types.int64(counter), lambda _, builder, __, values: builder.atomic_rmw("add", values[0], I64(1), "acq_rel")


@intrinsic
def raise_to(_: Context, counter: PointerType, count: types.Type) -> Intrinsic:
    """Returns the old count, and leaves the greater of the two."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        address, count = values
        return builder.atomic_rmw("max", address, count, "acq_rel")

    return types.int64(counter, types.int64), lower


@intrinsic
def read_count(_: Context, counter: PointerType) -> Intrinsic:
    """Returns the count. The caller then sees all that the threads which counted had written."""
    return types.int64(counter), lambda _, builder, __, values: builder.load_atomic(values[0], "acquire", 8)


@intrinsic
def pause(_: Context) -> Intrinsic:
    """Leaves the core to its other hardware thread, in a loop that waits."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        if "+sse2" in target.FEATURES:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.none(), lower


@intrinsic
def copy(_: Context, destination: PointerType, source: PointerType, count: types.Type) -> Intrinsic:
    """Copies `count` elements between places that are the same or do not overlap."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        to, origin, count = values
        to = builder.bitcast(to, _BYTE_POINTER)
        origin = builder.bitcast(origin, _BYTE_POINTER)
        size = builder.mul(count, I64(destination.stored.bitwidth // 8))
        call_llvm(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), to, origin, size, ir.IntType(1)(0))

    return types.none(destination, destination, types.int64), lower


@intrinsic
def clear(_: Context, destination: PointerType, count: types.Type) -> Intrinsic:
    """Sets `count` elements to zero."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        start, count = values
        to = builder.bitcast(start, _BYTE_POINTER)
        size = builder.mul(count, I64(destination.stored.bitwidth // 8))
        call_llvm(builder, "llvm.memset.p0.i64", ir.VoidType(), to, ir.IntType(8)(0), size, ir.IntType(1)(0))

    return types.none(destination, types.int64), lower


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value, level: int = 1) -> None:
    """Emits a request to bring an address into that level of the cache."""
    read = I32(0)
    keep_close = I32(4 - level)
    data = I32(1)
    address = builder.bitcast(address, _BYTE_POINTER)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep_close, data)


@intrinsic
def prefetch(_: Context, pointer: PointerType) -> Intrinsic:
    """Asks for a cache line. The address need not be valid."""
    return types.none(pointer), lambda context, builder, _, values: emit_prefetch(builder, values[0])


@intrinsic
def prefetch_for_later(_: Context, pointer: PointerType) -> Intrinsic:
    """Prefetches into the second-level cache."""
    return types.none(pointer), lambda context, builder, _, values: emit_prefetch(builder, values[0], level=2)

"""Typed pointers for Numba kernels, with scalar and vector access.

`pointer + n` moves by elements and `pointer[i]` reads or writes one. float16 and bfloat16 are widened to
float32 by every read, and rounded to nearest even by every write. Nothing needs more than element alignment.
"""

import operator

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ctckit.runtime import target
from ctckit.runtime.compiler import I64, BaseContext, Context, DataModelManager, Intrinsic, Signature, Values
from ctckit.runtime.cpu.simd import I32, VectorType, broadcast, call_llvm, shuffle, type_suffix
from ctckit.runtime.target import LANES

_BYTE_POINTER = ir.IntType(8).as_pointer()


class PointerType(types.Type):
    def __init__(self, dtype: str) -> None:
        self.stored_as = dtype
        self.is_half = dtype in ("float16", "bfloat16")
        self.element = types.float32 if self.is_half else getattr(types, dtype)
        self.stored = types.uint16 if self.is_half else self.element
        super().__init__(f"Pointer({dtype})")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, pointer: PointerType) -> None:
        super().__init__(manager, pointer, manager.lookup(pointer.stored).get_value_type().as_pointer())


def _shaped_like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _constant(kind: ir.Type, number: float) -> ir.Value:
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def _widen(builder: ir.IRBuilder, pointer: PointerType, raw: ir.Value) -> ir.Value:
    if not pointer.is_half:
        return raw
    floats = _shaped_like(raw, ir.FloatType())
    words = _shaped_like(raw, I32)
    if pointer.stored_as == "float16" and target.CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(raw, _shaped_like(raw, ir.HalfType())), floats)
    bits = builder.shl(builder.zext(raw, words), _constant(words, 16))
    if pointer.stored_as == "bfloat16":
        return builder.bitcast(bits, floats)
    sign = builder.and_(bits, _constant(words, -(2**31)))
    size = builder.lshr(builder.xor(bits, sign), _constant(words, 3))
    finite = builder.bitcast(builder.fmul(builder.bitcast(size, floats), _constant(floats, 2.0**112)), words)
    special = builder.icmp_unsigned(">=", size, _constant(words, 0x7C00 << 13))
    size = builder.select(special, builder.or_(size, _constant(words, 0x7F800000)), finite)
    return builder.bitcast(builder.or_(size, sign), floats)


def _narrow(builder: ir.IRBuilder, pointer: PointerType, value: ir.Value) -> ir.Value:
    if not pointer.is_half:
        return value
    halves = _shaped_like(value, ir.IntType(16))
    words = _shaped_like(value, I32)
    if pointer.stored_as == "float16" and target.CONVERTS_HALVES:
        return builder.bitcast(builder.fptrunc(value, _shaped_like(value, ir.HalfType())), halves)

    def word(number: int) -> ir.Value:
        return _constant(words, number)

    def drop_bits(bits: ir.Value, count: int) -> ir.Value:
        odd = builder.and_(builder.lshr(bits, word(count)), word(1))
        return builder.lshr(builder.add(builder.add(bits, word(2 ** (count - 1) - 1)), odd), word(count))

    bits = builder.bitcast(value, words)
    if pointer.stored_as == "bfloat16":
        rounded = drop_bits(bits, 16)
    else:
        size = builder.and_(bits, word(0x7FFFFFFF))
        normal = drop_bits(builder.sub(size, word(112 << 23)), 13)
        # Adding 0.5 leaves a subnormal's digits, rounded, at the end of the fraction.
        shifted = builder.fadd(builder.bitcast(size, value.type), _constant(value.type, 0.5))
        subnormal = builder.sub(builder.bitcast(shifted, words), word(126 << 23))
        rounded = builder.select(builder.icmp_unsigned("<", size, word(113 << 23)), subnormal, normal)
        rounded = builder.select(builder.icmp_unsigned(">=", size, word(143 << 23)), word(0x7C00), rounded)
        rounded = builder.or_(rounded, builder.lshr(builder.xor(bits, size), word(16)))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), word(0x7FFF), rounded), halves)


def _offset(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


def _indexed(pointer: types.Type, index: types.Type) -> bool:
    return isinstance(pointer, PointerType) and isinstance(index, types.Integer)


type_callable(operator.add)(lambda _: lambda pointer, index: pointer if _indexed(pointer, index) else None)
type_callable(operator.getitem)(lambda _: lambda p, index: p.element if _indexed(p, index) else None)
type_callable(operator.setitem)(lambda _: lambda p, index, value: types.none if _indexed(p, index) else None)
lower_builtin(operator.add, PointerType, types.Integer)(_offset)


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _get(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    return _widen(builder, signature.args[0], builder.load(_offset(context, builder, signature, values)))


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _set(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    pointer = signature.args[0]
    value = context.cast(builder, values[2], signature.args[2], pointer.element)
    builder.store(_narrow(builder, pointer, value), _offset(context, builder, signature, values))
    return context.get_dummy_value()


def _vector_pointer(context: BaseContext, builder: ir.IRBuilder, pointer: PointerType, address: ir.Value) -> ir.Value:
    return builder.bitcast(address, ir.VectorType(context.get_value_type(pointer.stored), LANES).as_pointer())


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    numbers = ir.VectorType(I32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, I32)))


@intrinsic
def load(_: Context, pointer: PointerType) -> Intrinsic:
    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        raw = builder.load(_vector_pointer(context, builder, pointer, values[0]), align=1)
        return _widen(builder, pointer, raw)

    return VectorType(pointer.element)(pointer), lower


@intrinsic
def store(_: Context, pointer: PointerType, vector: VectorType) -> Intrinsic:
    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        address = _vector_pointer(context, builder, pointer, values[0])
        builder.store(_narrow(builder, pointer, values[1]), address, align=1)

    return types.none(pointer, VectorType(pointer.element)), lower


def _masked_load(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value) -> ir.Value:
    kind = address.type.pointee
    return call_llvm(builder, f"llvm.masked.load.{type_suffix(kind)}.p0", kind, address, I32(1), mask, kind(None))


@intrinsic
def load_first(_: Context, pointer: PointerType, count: types.Type, fill: types.Type) -> Intrinsic:
    """Reads `count` lanes at most, and no memory beyond them; the others hold `fill`."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        mask = _first_lanes(builder, values[1])
        raw = _masked_load(builder, _vector_pointer(context, builder, pointer, values[0]), mask)
        return builder.select(mask, _widen(builder, pointer, raw), broadcast(builder, values[2]))

    return VectorType(pointer.element)(pointer, types.int64, pointer.element), lower


@intrinsic
def store_first(_: Context, pointer: PointerType, count: types.Type, vector: VectorType) -> Intrinsic:
    """Writes `count` lanes at most."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        address = _vector_pointer(context, builder, pointer, values[0])
        raw = _narrow(builder, pointer, values[2])
        # A masked store is microcoded on AMD processors, so whole vectors avoid it.
        with builder.if_else(builder.icmp_signed(">=", values[1], I64(LANES))) as (whole, part):
            with whole:
                builder.store(raw, address, align=1)
            with part:
                name = f"llvm.masked.store.{type_suffix(raw.type)}.p0"
                call_llvm(builder, name, ir.VoidType(), raw, address, I32(1), _first_lanes(builder, values[1]))

    return types.none(pointer, types.int64, VectorType(pointer.element)), lower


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
    """Transposes a square of LANES."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        def vector_at(start: ir.Value, row: ir.Value, stride: ir.Value) -> ir.Value:
            return _vector_pointer(context, builder, to, builder.gep(start, [builder.mul(row, stride)]))

        mask = _first_lanes(builder, values[5])
        last = builder.sub(values[4], I64(1))
        vectors = []
        for row in map(I64, range(LANES)):
            row = builder.select(builder.icmp_signed("<", row, last), row, last)
            vectors.append(_masked_load(builder, vector_at(values[2], row, values[3]), mask))
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):  # swaps that bit of row and lane
            low = [lane + (LANES - bit if lane & bit else 0) for lane in range(LANES)]
            orders = low, [lane + bit for lane in low]
            vectors = [shuffle(builder, vectors[i & ~bit], vectors[i | bit], orders[i & bit > 0]) for i in range(LANES)]
        for index, vector in enumerate(vectors):
            builder.store(vector, vector_at(values[0], I64(index), values[1]), align=1)

    return types.none(to, types.int64, to, types.int64, types.int64, types.int64), lower


@intrinsic
def gather(_: Context, pointer: PointerType, indices: PointerType) -> Intrinsic:
    """Returns `pointer[indices[lane]]` in each lane."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        raw = ir.VectorType(context.get_value_type(pointer.stored), LANES)(ir.Undefined)
        for lane in range(LANES):
            index = builder.load(builder.gep(values[1], [I32(lane)]))
            raw = builder.insert_element(raw, builder.load(builder.gep(values[0], [index])), I32(lane))
        return _widen(builder, pointer, raw)

    return VectorType(pointer.element)(pointer, indices), lower


@intrinsic
def splat(_: Context, pointer: PointerType, scalar: types.Type) -> Intrinsic:
    """Returns `scalar` in every lane of the kind of vector that `pointer` loads."""
    signature = VectorType(pointer.element)(pointer, pointer.element)
    return signature, lambda context, builder, _, values: broadcast(builder, values[1])


def _recast(pointer: PointerType, dtype: str) -> Intrinsic:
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
    return types.int64(counter, types.int64), lambda _, builder, __, values: builder.atomic_rmw(
        "max", *values, "acq_rel"
    )


@intrinsic
def read_count(_: Context, counter: PointerType) -> Intrinsic:
    """The caller then sees all that the threads which counted had written."""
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
        to, origin = (builder.bitcast(value, _BYTE_POINTER) for value in values[:2])
        size = builder.mul(values[2], I64(destination.stored.bitwidth // 8))
        call_llvm(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), to, origin, size, ir.IntType(1)(0))

    return types.none(destination, destination, types.int64), lower


@intrinsic
def clear(_: Context, destination: PointerType, count: types.Type) -> Intrinsic:
    """Sets `count` elements to zero."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        to = builder.bitcast(values[0], _BYTE_POINTER)
        size = builder.mul(values[1], I64(destination.stored.bitwidth // 8))
        call_llvm(builder, "llvm.memset.p0.i64", ir.VoidType(), to, ir.IntType(8)(0), size, ir.IntType(1)(0))

    return types.none(destination, types.int64), lower


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value, level: int = 1) -> None:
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

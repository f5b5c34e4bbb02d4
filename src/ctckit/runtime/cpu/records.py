"""Pointers to NumPy records for Numba kernels, each a whole number of 64-bit words.

A job's field of type `Annotated[Pointer, dtype]` points to records of that structured dtype. `pointer[i]` is a view
whose fields are attributes, `pointer[i] = record` copies one, and `pointer + n` moves by records.
"""

import operator
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from ctckit.runtime.compiler import BaseContext, Context, DataModelManager, Signature, Values
from ctckit.runtime.cpu.memory import Typer, emit_offset

Record: TypeAlias = Any  # how kernels annotate one record


class RecordsType(types.Type):
    """Numba's type of a pointer to records of one structured dtype."""

    def __init__(self, dtype: np.dtype) -> None:
        self.record = numba.from_dtype(dtype)
        super().__init__(f"Records({self.record})")


@register_model(RecordsType)
class _RecordsModel(models.PrimitiveModel):
    """Tells Numba that an array of records is a bare LLVM pointer to their bytes."""

    def __init__(self, manager: DataModelManager, records: RecordsType) -> None:
        super().__init__(manager, records, ir.ArrayType(ir.IntType(8), records.record.size).as_pointer())


def _indexed(records: types.Type, index: types.Type) -> bool:
    return isinstance(records, RecordsType) and isinstance(index, types.Integer)


@type_callable(operator.add)
def _type_of_sum(_: Context) -> Typer:
    return lambda records, index: records if _indexed(records, index) else None


@type_callable(operator.getitem)
def _type_of_item(_: Context) -> Typer:
    return lambda records, index: records.record if _indexed(records, index) else None


@type_callable(operator.setitem)
def _type_of_assignment(_: Context) -> Typer:
    return lambda records, index, record: types.none if _indexed(records, index) else None


# Numba holds a record as its address, so reading one is the same as moving the pointer.
lower_builtin(operator.add, RecordsType, types.Integer)(emit_offset)
lower_builtin(operator.getitem, RecordsType, types.Integer)(emit_offset)


@lower_builtin(operator.setitem, RecordsType, types.Integer, types.Record)
def _set(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    # As 64-bit words, since LLVM would move an array of bytes one at a time.
    words = ir.VectorType(ir.IntType(64), signature.args[0].record.size // 8).as_pointer()
    _, _, record = values
    content = builder.load(builder.bitcast(record, words), align=1)
    place = emit_offset(context, builder, signature, values)
    builder.store(content, builder.bitcast(place, words), align=1)
    return context.get_dummy_value()

"""The native loop that runs a plan's steps, and the translation of those steps into its instructions.

A run has a frame of 64-bit words: the values given to it, then constants and room for results, then its uploads. An
instruction is four words, (operation, target, left, right), of which the last three number words of the frame.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

from numba import types

from ctckit.runtime import compiler, sizes
from ctckit.runtime.compiler import Pointer, address_of, call_function
from ctckit.runtime.sizes import BLOCK, Int, Size
from ctckit.runtime.steps import UPLOAD_BYTES, Call, Evaluate, Repeat, Steps

_CALL, _CHECKED_CALL, _JUMP_UNLESS_LESS, _END = range(BLOCK + 1, BLOCK + 5)
_SLACK = bytes(UPLOAD_BYTES)
_MOST_ARGUMENTS = 24  # every call is given as many, if need be from the slack, and ignores those it does not take


def _execute(code: Pointer, frame: Pointer) -> int:
    """Returns 0, or the place of the instruction that failed in the upper half and its status in the lower."""
    place = failure = 0
    while code[place] != _END:
        operation = code[place]
        target = code[place + 1]
        left = frame[code[place + 2]]
        right = frame[code[place + 3]]
        if operation == sizes.ADD:
            frame[target] = left + right
        elif operation == sizes.SUBTRACT:
            frame[target] = left - right
        elif operation == sizes.MULTIPLY:
            frame[target] = left * right
        elif operation == sizes.DIVIDE:
            frame[target] = left // right
        elif operation in (sizes.AND, sizes.OR):
            frame[target] = left & right if operation == sizes.AND else left | right
        elif operation == sizes.LESS:
            frame[target] = left < right
        elif operation in (sizes.SMALLER, sizes.LARGER):
            frame[target] = left if (left < right) == (operation == sizes.SMALLER) else right
        elif operation == sizes.ROOT:
            frame[target] = int(left ** (1 / right) + 0.5)
        elif operation == sizes.LOAD:
            frame[target] = frame[(left - address_of(frame)) >> 3]
        elif operation == BLOCK:
            frame[target] = address_of(frame) + 8 * code[place + 2]
        elif operation == _JUMP_UNLESS_LESS:
            place = place if left < right else target - 4
        elif operation == _CALL or not failure:
            status = call_function(left, right, _MOST_ARGUMENTS) & 0xFFFFFFFF
            failure = place << 32 | status if status and operation == _CHECKED_CALL else failure
        place += 4
    return failure


@functools.cache
def address() -> int:
    """Returns where the compiled loop is."""
    words = types.CPointer(types.int64)
    return compiler.load("loop", __file__, lambda: _execute, types.int64(words, words))


class Instructions:
    """A plan's steps as the loop takes them. `given` are the sizes whose values each run brings."""

    def __init__(self, given: Sequence[Size], steps: Steps) -> None:
        self._frame = [0] * len(given)
        self._places = {size: place for place, size in enumerate(given)}
        self._constant = functools.cache(self._new_word)
        self._code: list[int] = []
        self._explanations: dict[int, Callable[[int], str]] = {}
        self._places[steps.uploads] = self._emit(BLOCK, self._new_word(), 0)
        self._translate(steps.body)
        self._code[2] = len(self._frame)  # only now is it known where the uploads start
        self.pack = struct.Struct(f"{len(given)}q").pack
        self._execute = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)(address())
        self.code = struct.pack(f"{len(self._code) + 1}q", *self._code, _END)
        self._rest_of_frame = struct.pack(f"{len(self._frame) - len(given)}q", *self._frame[len(given) :])
        del self._places, self._code, self._frame, self._constant

    def frame(self, given: bytes, uploads: bytes = b"") -> bytes:
        """Returns a frame as new bytes, which the loop may write to."""
        return b"".join((given, self._rest_of_frame, uploads, _SLACK))

    def run(self, given: bytes, uploads: bytes) -> None:
        failure = self._execute(self.code, self.frame(given, uploads))
        if failure:
            raise RuntimeError(self._explanations[failure >> 32](failure & 0xFFFFFFFF))

    def _new_word(self, value: int = 0) -> int:
        self._frame.append(value)
        return len(self._frame) - 1

    def _emit(self, operation: int, target: int, left: int, right: int = 0) -> int:
        self._code += operation, target, left, right
        return target

    def _place(self, size: Int) -> int:
        """Returns the word that holds `size`, once the instructions so far have run."""
        if not isinstance(size, Size):
            return self._constant(size)
        if size not in self._places:
            operands = [self._place(operand) for operand in size.operands]
            if size.operation == BLOCK:
                zero = self._constant(0)
                first = len(self._frame)
                for operand in operands:
                    self._emit(sizes.ADD, self._new_word(), operand, zero)
                operands = [first]
            self._places[size] = self._emit(size.operation, self._new_word(), *operands)
        return self._places[size]

    def _translate(self, body: Sequence[Call | Repeat | Evaluate]) -> None:
        for step in body:
            if isinstance(step, Evaluate):
                self._place(step.size)
                continue
            if isinstance(step, Repeat):
                self._translate_loop(step)
                continue
            operands = self._place(step.function), self._place(Size(BLOCK, *step.arguments))
            if step.explain is not None:
                self._explanations[len(self._code)] = step.explain
            self._emit(_CALL if step.explain is None else _CHECKED_CALL, 0, *operands)

    def _translate_loop(self, loop: Repeat) -> None:
        count = self._place(loop.turns)
        zero = self._constant(0)
        outside = dict(self._places)  # what is computed inside is not there if the loop takes no turn
        turn = self._places[loop.turn] = self._emit(sizes.ADD, self._new_word(), zero, zero)
        start = len(self._code)
        self._emit(_JUMP_UNLESS_LESS, 0, turn, count)
        self._translate(loop.body)
        self._emit(sizes.ADD, turn, turn, self._constant(1))
        self._emit(_JUMP_UNLESS_LESS, start, zero, zero)
        self._code[start + 1] = len(self._code)
        self._places = outside

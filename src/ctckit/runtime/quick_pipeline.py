"""Has Numba only translate functions to LLVM's language, so that each kernel is optimised once, as a whole.

Left to itself, Numba optimises every helper twice and makes machine code of it, and then does the same again inside
each of its callers. That took over half of a first call's time.

This is a `Pipeline` of numba_pipeline.py, and the only module that may use Numba's internals.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types
from numba.core import cgutils, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.typing import Context, Signature

from ctckit.runtime import target

# Kernels have no closures, exceptions or counted references, so these few of Numba's passes suffice.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Draft(JITCodeLibrary):
    """Keeps the text of what is added to it, and holds no code that can run."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self.texts: list[str] = []

    def add_ir_module(self, module: Any) -> None:
        self.texts.append(cgutils.normalize_ir_text(str(module)))

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _Drafting(Compiler):
    """Numba's compiler with only the passes that kernels need, and with no machine code at its end."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _Draft(self.state.targetctx.codegen(), "draft")
        # Numba files a function under its executable, which must be some built-in. The context is a copy.
        self.state.targetctx.get_executable = lambda *_: object().__sizeof__

    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("quick_pipeline")
        manager._ENFORCING = False  # or it would work out every variable's lifetime again after each pass
        for each in _PASSES:
            manager.add_pass(each)
        manager.finalize()
        return [manager]


_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_rewrites": True, "pipeline_class": _Drafting}


def helper(function: Callable[..., object], inline: bool) -> Any:
    """Returns Numba's dispatcher for a function that kernels call."""
    compiled = numba.njit(function, forceinline=inline, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    template = compiled.get_call_template
    # Each constant argument would count as a type of its own, for which the function is translated again.
    compiled.get_call_template = lambda kinds, keywords: template(tuple(map(types.unliteral, kinds)), keywords)
    return compiled


@contextlib.contextmanager
def _remembering_signatures() -> Iterator[None]:
    """Caches the signature of each call, which Numba would search for anew in every round of type inference."""
    resolve = types.Function.get_call_type
    known = {}

    def remembered(function: types.Function, context: Context, arguments: tuple, keywords: dict) -> Signature:
        key = (function, context, *arguments, *dict(keywords).items())
        if key not in known:
            known[key] = resolve(function, context, arguments, keywords)
        return known[key]

    with global_compiler_lock:  # so no other thread's compilation sees the change
        types.Function.get_call_type = remembered
        try:
            yield
        finally:
            types.Function.get_call_type = resolve


def translate(function: Callable[..., object], signature: Signature) -> tuple[llvm.ModuleRef, str]:
    """Returns a module with the function and all that it calls, and the name of its C entry there."""
    with _remembering_signatures():
        compiled = numba.cfunc(signature, **_OPTIONS)(function)
    libraries = [compiled._library]
    module = llvm.parse_assembly("")
    module.triple = llvm.get_process_triple()
    module.data_layout = str(target.machine().target_data)
    for library in libraries:
        if isinstance(library, _Draft):
            libraries += [own for own in dict.fromkeys(library._linking_libraries) if own not in libraries]
            for text in library.texts:
                module.link_in(llvm.parse_assembly(text))
        else:  # one of Numba's own functions
            module.link_in(library._get_module_for_linking(), preserve=True)
    return module, compiled.native_name

"""Has Numba only translate functions to LLVM's language, so that each kernel is optimised once, as a whole.

Left to itself, Numba optimises every helper twice and makes machine code of it, and then does the same again inside
each of its callers. That took over half of a first call's time.
"""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typing import Signature

from ctckit.runtime import target

ENTRY = "ctckit_entry"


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
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _Draft(self.state.targetctx.codegen(), "draft")
        # Numba files a function under its executable, which must be some built-in. The context is a copy.
        self.state.targetctx.get_executable = lambda *_: object().__sizeof__


OPTIONS = {"error_model": "numpy", "_nrt": False, "no_rewrites": True, "pipeline_class": _Drafting}


def machine_code(function: Callable[..., object], signature: Signature) -> bytes:
    """An object file, in which the function is a C function named ENTRY."""
    compiled = numba.cfunc(signature, **OPTIONS)(function)
    libraries, module, machine = [compiled._library], llvm.parse_assembly(""), target.machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for library in libraries:
        if isinstance(library, _Draft):
            libraries += [own for own in dict.fromkeys(library._linking_libraries) if own not in libraries]
            for text in library.texts:
                module.link_in(llvm.parse_assembly(text))
        else:  # one of Numba's own functions
            module.link_in(library._get_module_for_linking(), preserve=True)
    module.get_function(compiled.native_name).name = ENTRY
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name != ENTRY:
            each.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)

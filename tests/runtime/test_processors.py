"""The CPU kernels on other processors than this one. Also a pytest plugin, for the runs that it starts.

As a program it runs those tests in its own process, which is how `make test-aarch64` runs them under an emulator.
"""

import os
import platform
import re
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import ctckit
from ctckit.runtime import target
from tests.helpers import output_of, start_python

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
# Between them these use every kernel.
TESTS = {
    "tests/runtime/test_simd.py": "test_halves or test_exponentials",
    "tests/loss/test_values.py": "cpu and threshold",
    "tests/transducer/test_values.py": "cpu and several_strips",
    "tests/transducer_search/test_values.py": "cpu and float32_matches",
    "tests/output_layer/test_joint.py": "cpu and dropout_is",
    "tests/output_layer/test_linear.py": "multiplies_bfloat16 and pairs",
    "tests/test_greedy.py": "cpu and test_sizes",
    "tests/test_sequence.py": "cpu and test_dtypes_and_layouts and float32",
    "tests/rnn/test_values.py": "cpu and test_sizes",
    "tests/compat/test_paddle.py": "cpu and batch_step and dtype1",
    "tests/align/test_paths.py": "cpu and several_tiles",
    "tests/align/test_segments.py": "without_labels",
    "tests/test_text.py": "batch",
    "tests/ngram/test_kenlm.py": "scores_are_kenlms",
    "tests/transducer_search/test_beam.py": "cpu and every_text and rnnt",
    "tests/beam/test_search.py": "any_split and True",
}
CHOSEN = " or ".join(f"({Path(file).name} and ({tests}))" for file, tests in TESTS.items())
AVX2 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma"


def pytest_configure():
    """Has every kernel that this run compiles compiled for ARM too."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm, own_machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=1), target.machine

    def machine():
        own = own_machine()
        emit = own.emit_object

        def emit_both(module):
            text = re.sub(r'target (triple|datalayout) = ".*"|"target-(cpu|features)"="[^"]*"', "", str(module))
            text = re.sub(r"[\w.]{500,}", lambda name: f"long.{hash(name[0])}", text)  # LLVM cannot read those back
            assert "llvm.x86" not in text
            assert arm.emit_object(llvm.parse_assembly(text))[18:20] == b"\xb7\0"  # ELF's number for aarch64
            return emit(module)

        own.emit_object = emit_both
        return own

    target.machine = machine


def run_tests(cache, *options, **variables):
    arguments = "-m", "pytest", "-q", "-k", CHOSEN, *options, *TESTS
    assert " passed" in output_of(start_python(*arguments, CTCKIT_CACHE=os.fspath(cache), **variables))
    sources = "".join(path.read_text("utf-8") for path in Path(ctckit.__file__).parent.rglob("*.py"))
    assert {path.name.split("-")[1] for path in cache.glob("cpu-*")} >= set(re.findall(r"@Kernel\ndef (\w+)", sources))


@pytest.mark.slow
def test_a_generic_processor_and_aarch64(tmp_path):
    run_tests(tmp_path, "-p", "tests.runtime.test_processors", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


@pytest.mark.slow
@pytest.mark.skipif(target.LANES != 16, reason="only an AVX-512 machine needs a run of its own for AVX2")
def test_avx2(tmp_path):
    run_tests(tmp_path, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=AVX2)


if __name__ == "__main__":
    raise SystemExit(pytest.main(["-v", "-k", CHOSEN, *TESTS]))

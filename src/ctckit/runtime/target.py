"""The processor that CPU kernels are compiled for: this one, unless Numba's variables name another."""

import platform

import llvmlite.binding as llvm
from numba import config


def _host_features() -> str:
    features = llvm.get_host_cpu_features()
    for name in features:
        if name.startswith("avx") and not config.ENABLE_AVX:
            features[name] = False
    return features.flatten()


CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = _host_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_enabled = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
_ARM = platform.machine().lower() in ("aarch64", "arm64")

# How many float32 values a register holds.
if "avx512f" in _enabled:
    LANES = 16
elif "avx2" in _enabled:
    LANES = 8
else:
    LANES = 4
REGISTERS = 32 if _ARM or "avx512f" in _enabled else 16
CONVERTS_HALVES = _ARM or "f16c" in _enabled
MULTIPLIES_BFLOAT16 = {"avx512f", "avx512bf16"} <= _enabled
HAS_AMX = MULTIPLIES_BFLOAT16 and {"amx-tile", "amx-bf16"} <= _enabled


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # The relocation models under which LLVM's JIT linker loads code on each architecture.
    relocation = "default"
    if target.name.startswith("x86"):
        relocation = "static"
    elif "ppc" in target.name:
        relocation = "pic"
    return target.create_target_machine(
        cpu=CPU_NAME, features=FEATURES, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )

"""Checks, in the header that comes with JAX, that XLA's structs still hold what handler.py reads and writes.

XLA's foreign function interface grows by appending, and renames its types now and then. So a version is accepted if
each member that we use is where we look for it.
"""

import re
from pathlib import Path

import jax

# The members that each struct must begin with. A `*` is a pointer that we do not use, under whatever name.
_BEGINNINGS = {
    "Api": "struct_size extension_start api_version * Error_Create * * * Stream_Get" + " *" * 12 + " DeviceOrdinal_Get",
    "Buffer": "struct_size extension_start dtype data",
    "CallFrame": "struct_size extension_start api ctx stage args rets attrs",
    "Attrs": "struct_size extension_start size types names attrs",
    "Scalar": "dtype value",
    "Metadata": "struct_size api_version traits",
    "Metadata_Extension": "extension_base metadata",
}
# These may not grow either: they lie inside others, or we make them.
_WHOLES = {
    "Api_Version": "struct_size extension_start major_version minor_version",
    "Args": "struct_size extension_start size types args",
    "Rets": "struct_size extension_start size types rets",
    "Error_Create_Args": "struct_size extension_start message errc",
    "Stream_Get_Args": "struct_size extension_start ctx stream",
    "DeviceOrdinal_Get_Args": "struct_size extension_start ctx device_ordinal",
}
_EXTENSION = "struct_size type next"  # whichever struct `extension_base` is


def header() -> str:
    """Returns the header's text, without its comments."""
    text = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text(encoding="utf-8")
    return re.sub(r"//.*|/\*(?s:.*?)\*/", "", text)


def changed_structs(text: str) -> list[str]:
    """Returns the names of the structs that no longer hold what we use."""
    bodies = dict(re.findall(r"struct XLA_FFI_(\w+) \{(.*?)\}", text, re.S))
    extension = re.search(r"XLA_FFI_(\w+) extension_base;", text)
    extension_name = extension[1] if extension else "Extension_Base"
    wholes = _WHOLES | {extension_name: _EXTENSION}
    changed = []
    for name, wanted in (_BEGINNINGS | wholes).items():
        members = [each.removeprefix("XLA_FFI_") for each in re.findall(r"(\w+)\)?;", bodies.get(name, ""))]
        pattern = wanted.replace("*", r"\w+")
        if name not in wholes:
            pattern += r"( \w+)*"  # any members may follow
        if not re.fullmatch(pattern, " ".join(members)):
            changed.append(f"XLA_FFI_{name}")
    return changed

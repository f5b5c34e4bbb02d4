"""Finds functions of shared libraries, so that plans can call them."""

import ctypes


def function_address(library: ctypes.CDLL, name: str) -> int:
    """Returns where native code can call a library's function."""
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0

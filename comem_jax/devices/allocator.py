"""Tells the C library to keep freed memory for the next step, rather than hand it back."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h
_MEBIBYTE = 2**20
_LIMITS = {
    _MMAP_THRESHOLD: 64 * _MEBIBYTE,  # a larger block still goes back as soon as it is freed
    _TRIM_THRESHOLD: 256 * _MEBIBYTE,
    _TOP_PAD: 64 * _MEBIBYTE,  # the size of a thread's heap, which then outlives its last block
}


def keep_freed_memory() -> bool:
    """Makes glibc reuse large blocks for the rest of the process, and returns whether it will.

    On a CPU, XLA allocates a step's temporary arrays in every call. glibc returns blocks of that
    size to the system, so each call pays a page fault for each 4 KB. This affects the whole
    process, so only the commands ask for it, and a user's own settings for the allocator come
    first.
    """
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    is_tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return False
    return all(ctypes.CDLL(None).mallopt(option, size) for option, size in _LIMITS.items())

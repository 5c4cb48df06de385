"""Tuning the process's memory allocator. Commands do this; a program that imports ISMT keeps its own settings."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """glibc returns each large tensor's pages to the kernel, and the next step then faults them all in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # or other threads' heaps would still be returned

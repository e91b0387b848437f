import os
import platform
import subprocess
import sys

import pytest

from comem_jax.devices.allocator import keep_freed_memory

FAULTS = """
import resource, sys
from comem_jax.devices.allocator import keep_freed_memory

if sys.argv[1] == "keep":
    keep_freed_memory()
bytearray(48 * 2**20)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytearray(48 * 2**20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets glibc's allocator")
def test_a_freed_block_is_used_again_without_page_faults():
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    kept, returned = (
        int(subprocess.check_output([sys.executable, "-c", FAULTS, mode], env=plain))
        for mode in ("keep", "return")
    )
    assert kept < returned / 4


def test_a_users_own_settings_come_first(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "2")
    assert not keep_freed_memory()

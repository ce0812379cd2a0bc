import platform
import subprocess
import sys

import pytest

from tests import support

SCRIPT = """
import psutil
from can_flower.training import compute

def held():
    return psutil.Process().memory_info().rss // 2**20

compute.give_back_freed_memory()  # What the imports have left would otherwise count.
start = held()
for step in (lambda: None, compute.keep_freed_memory):
    step()
    block = b"x" * (64 * 2**20)
    del block
    print(held() - start)
compute.give_back_freed_memory()
print(held() - start)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these options")
def test_freed_memory_is_kept_until_it_is_given_back():
    said = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=support.ROOT)

    assert [int(line) for line in said.split()] == pytest.approx([0, 64, 0], abs=4)

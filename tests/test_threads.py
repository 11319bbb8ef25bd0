import subprocess
import sys

import pytest

from barreleye import threads


def test_native_thread_pools_respect_the_cpu_quota():
    """`LOKY_MAX_CPU_COUNT` simulates the cgroup CPU quota that joblib reads in a container."""
    script = """
import os
os.environ |= {"LOKY_MAX_CPU_COUNT": "1", "OPENBLAS_NUM_THREADS": "2"}
import cv2, threadpoolctl, barreleye
cv2.setNumThreads(2)
barreleye.load(lambda image: barreleye.Objects())
print(cv2.getNumThreads(), max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 1\n"


@pytest.mark.parametrize("core_count", [1, 2])
def test_task_results_and_errors_can_be_awaited_in_any_order(monkeypatch, core_count):
    monkeypatch.setattr(threads, "get_cpu_count", lambda: core_count)
    wait_functions = [threads.start_task(lambda n=n: 12 // n) for n in range(5)]
    assert [wait() for wait in wait_functions[:0:-1]] == [3, 4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        wait_functions[0]()

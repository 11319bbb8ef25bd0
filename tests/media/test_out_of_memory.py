import av
import cv2
import numpy as np
import pytest

EXABYTE = 2**60


def make_failing_function(error):
    def raise_error():
        raise error

    return raise_error


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.zeros(EXABYTE, np.uint8),
        lambda: cv2.resize(np.zeros((2, 2), np.uint8), (2**30, 2**30)),
        make_failing_function(av.error.MemoryError(12, "Cannot allocate memory")),
        make_failing_function(
            Exception("[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : ... std::bad_alloc")
        ),
        make_failing_function(
            RuntimeError("Exception from cpu_memory.cpp:\nFailed to allocate 64 bytes")
        ),
        make_failing_function(
            RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate")
        ),
        make_failing_function(RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")),
        make_failing_function(RuntimeError("can't start new thread")),
        make_failing_function(
            ImportError("libtorch_cpu.so: failed to map segment from shared object")
        ),
    ],
)
def test_out_of_memory_is_a_one_line_error(command, monkeypatch, allocate):
    monkeypatch.setattr("barreleye.api.detect.detect", lambda **_: allocate())
    result = command("detect", "a.jpg", "-o", "-")
    assert result.status == 2 and result.err.startswith("barreleye: out of memory")
    assert result.err.count("\n") == 1

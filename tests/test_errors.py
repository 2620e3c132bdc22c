import pytest

from affseg.errors import explain


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    ],
)
def test_a_failed_allocation_in_nvidias_libraries_is_a_lack_of_memory(message):
    assert explain(RuntimeError(message)) == explain(MemoryError())


def test_torch_that_cannot_start_beside_pyqt5_on_windows_is_not_blamed_on_the_disk():
    error = OSError(22, "A dynamic link library (DLL) initialization routine failed")
    error.winerror = 1114
    assert "PyQt6" in explain(error)
    assert "disk" not in explain(error)

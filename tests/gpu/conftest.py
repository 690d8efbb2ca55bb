import pytest
import torch


def pytest_collection_finish():
    """A skipped GPU tier would look like a passed one."""
    if not torch.cuda.is_available():
        pytest.exit("The GPU tier needs a CUDA GPU, and PyTorch finds none.", returncode=1)


@pytest.fixture(autouse=True, scope="module")
def idle_gpu():
    """The engines need the memory that this process's allocator has kept."""
    torch.cuda.empty_cache()

import pytest

from tests.support.simulated_spark import SimulatedSpark


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    with SimulatedSpark(tmp_path_factory.mktemp("vllm")) as simulated:
        yield simulated

"""Every test in this folder runs inside one simulated Spark, in which Triton interprets vLLM's kernels."""

from concurrent.futures import ProcessPoolExecutor
from inspect import signature
from multiprocessing import get_context

import pytest

from tests.support import big_models


@pytest.fixture(scope="session", autouse=True)
def spark_process(tmp_path_factory):
    cache = tmp_path_factory.mktemp("vllm-cache")
    with ProcessPoolExecutor(1, get_context("spawn"), big_models.become_spark, (cache,)) as process:
        yield process


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in signature(test).parameters}
    if failure := fixtures["spark_process"].submit(big_models.run_test, test, arguments).result():
        pytest.fail(failure, pytrace=False)
    return True

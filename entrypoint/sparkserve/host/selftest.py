"""Run a recipe's self-test on this machine, in the container or the venv that would serve it."""

import time
from dataclasses import replace
from pathlib import Path

from sparkserve.base.console import Say
from sparkserve.base.files import exclusive
from sparkserve.base.findings import refuse
from sparkserve.base.paths import state_root
from sparkserve.host import checks, compose, fetch, native
from sparkserve.plan.launch import Launch
from sparkserve.protocol.selftest import SelftestResult, read_result
from sparkserve.recipes.mods import has_selftest, selftest_mod
from sparkserve.weights.ensure import cached_snapshot
from sparkserve.weights.needs import weights_of


def run_selftest(launch: Launch, *, want_native: bool, say: Say) -> SelftestResult:
    """Run the self-test, with its log on standard error. It stops no server: it needs little memory."""
    selftest_mod(launch.name, launch.recipe)
    folder = state_root() / launch.name
    with exclusive(folder / "selftest.lock", f"testing {launch.name}"):
        needs = checks.needs_of(launch, container=not want_native and launch.recipe.device == "gpu")
        checks.check_host(launch, replace(needs, port=None, memory_share=None), say)
        runtime = fetch.runtime_for(launch, want_native=want_native, say=say)
        began = time.time()
        if isinstance(runtime, Path):
            status = native.run(launch, runtime, "--selftest")
        else:
            status = compose.run(launch, runtime, "--selftest")
        result = read_result(folder)
    if result is None or result.started_at < began:
        message = f"the self-test ended with status {status}, and left no result"
        raise refuse("selftest-crashed", message, "Remove the cause above, then try again.")
    return result


def is_worth_offering(launch: Launch) -> bool:
    """Whether a start would now download the weights of a recipe that has not passed its self-test here."""
    if launch.recipe.device != "gpu" or not has_selftest(launch.recipe):
        return False
    wanted = weights_of(launch.recipe, launch.nodes[0].argv)
    if all(cached_snapshot(weights, launch.host_env) for weights in wanted if not weights.optional):
        return False
    result = read_result(state_root() / launch.name)
    return not (result and result.passed)

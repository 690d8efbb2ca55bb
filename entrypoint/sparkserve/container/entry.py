"""The entrypoint: validate the environment, assemble vLLM's command, and hand it to the supervisor."""

import os
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from sparkserve.base.console import Say
from sparkserve.base.entries import secrets_of
from sparkserve.base.findings import Finding, Refusal, error, has_errors, os_error, warning
from sparkserve.base.paths import cache_root, state_root
from sparkserve.container.lock_drift import check_versions
from sparkserve.protocol import user
from sparkserve.protocol.other_image import keeping_file_access
from sparkserve.protocol.spec import SPEC_VARIABLE, NodeSpec
from sparkserve.protocol.state import HOLDS_WITHOUT_STATE, TRY_AGAIN
from sparkserve.recipes.mods import selftest_mod
from sparkserve.settings import rules


@dataclass(frozen=True)
class Validation:
    name: str
    order: NodeSpec | None
    env: Mapping[str, str]
    """This process's variables, with the plan's over them."""
    findings: Sequence[Finding]

    @property
    def ok(self) -> bool:
        return self.order is not None and not has_errors(self.findings)


def settle_in() -> Path:
    """Become the user, and return the folder for compile caches."""
    if not user.in_our_container():
        return cache_root() / "compile"
    with keeping_file_access():
        return user.become_user()


def validate(reference: str | None) -> Validation:
    """Check the environment and the plan.

    The launcher sends a plan that it has checked. Under plain Compose the plan is made here.
    """
    validation = _from_launcher() if SPEC_VARIABLE in os.environ else _from_settings(reference)
    if validation.order and validation.order.recipe.image:
        return validation  # the lock says nothing about another image
    return replace(validation, findings=[*validation.findings, *check_versions(validation.env)])


def _from_launcher() -> Validation:
    env = dict(os.environ)
    order = NodeSpec.decode(env.pop(SPEC_VARIABLE))
    # The image may bring variables that the launcher never saw.
    entries, _ = rules.choose_entries((), env, ())
    # Another image has run with the empty variables that it sets itself, and its user cannot remove them.
    judged = [entry for name, entry in entries.items() if not order.recipe.image or name in order.variables]
    findings = [
        *rules.check_not_empty(judged, order.allow_empty),
        *rules.check_arch(entries.get(rules.ARCH_VARIABLE)),
    ]
    if order.ignored:
        message = f"this image is older than the launcher, and ignores {', '.join(order.ignored)}"
        findings.append(warning("image-older", message, "To use them, run the image of this version."))
    return Validation(order.name, order, env, findings)


def _from_settings(reference: str | None) -> Validation:
    from sparkserve.models.checks import with_model_checks
    from sparkserve.models.lookup import with_model_recipe
    from sparkserve.plan.planner import make_plan
    from sparkserve.plan.request import read_request
    from sparkserve.recipes.kept import check_kept_under_compose, read_kept

    folder = user.PROJECT if user.in_our_container() else Path.cwd()
    request = with_model_recipe(read_request(reference, os.environ, folder=folder), reference)
    if user.in_our_container():
        # A service that names its own recipe has no label from RECIPE.
        shared = [entry for entry in request.entries if reference is None or entry.name != "RECIPE"]
        kept = read_kept(request.name, folder)[0]
        conflicts = [
            *rules.check_under_compose((entry for entry in shared if entry not in kept), os.environ),
            *check_kept_under_compose(kept, os.environ),
        ]
        request = replace(request, findings=[*map(_for_compose, request.findings), *conflicts])
    plan = make_plan(replace(request, solo=True, image="no-docker", look_at_paths=True))
    plan = with_model_checks(plan)
    if plan.launch is None:
        return Validation(plan.name, None, os.environ, plan.findings)
    node = plan.launch.nodes[0]
    return Validation(plan.name, NodeSpec.of(plan.launch, node), {**os.environ, **node.env}, plan.findings)


def _for_compose(finding: Finding) -> Finding:
    if finding.code != "unknown-recipe":
        return finding
    where = "Plain Compose sees only files under the folder of compose.yaml, by a relative path."
    return replace(finding, fix=f"{finding.fix} {where}")


def serve(validation: Validation, compile_cache: Path, *, hold: bool, say: Say) -> int:
    """Supervise vLLM, and return the exit status.

    With `hold`, a start that cannot succeed stays alive and unhealthy, so Docker cannot repeat it.
    """
    from sparkserve.container.job_builder import make_job  # a refusal does not wait for these imports
    from sparkserve.container.supervisor import main as supervisor

    order, folder = validation.order, state_root() / validation.name
    try:
        if order is None or not validation.ok:
            raise Refusal(*validation.findings)
        job = make_job(order, validation.env, folder, compile_cache, say)
    except Exception as problem:
        if not hold:
            raise
        _announce(folder)
        launch_id, secrets = order.launch_id if order else "", tuple(secrets_of(validation.env))
        return supervisor.hold(
            validation.name, folder, _findings_of(problem), launch_id=launch_id, secrets=secrets
        )
    _announce(folder)
    return supervisor.supervise(replace(job, hold=hold))


def _findings_of(problem: Exception) -> Sequence[Finding]:
    if isinstance(problem, Refusal):
        return problem.findings
    if isinstance(problem, OSError):
        return [os_error(problem)]
    traceback.print_exception(problem)
    fix = "Please report this, with the container's log."
    return [error("entrypoint-error", f"the entrypoint failed: {problem!r}", fix)]


def stay_down(problem: Exception, say: Say) -> int:
    """Name a failure that no supervisor could record, and wait to be stopped. An exit would be repeated."""
    signals = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    say("\n".join(map(str, _findings_of(problem))))
    say(f"{HOLDS_WITHOUT_STATE} {TRY_AGAIN}")
    signal.sigwait(signals)
    return 0


def with_cache_checked(validation: Validation) -> Validation:
    """Add the refusal of a cache that the weights could not be read from or fetched into."""
    from sparkserve.weights.ensure import check_cache
    from sparkserve.weights.needs import weights_of

    if validation.order and validation.ok:
        try:
            check_cache(weights_of(validation.order.recipe, validation.order.argv), validation.env)
        except Refusal as refusal:
            return replace(validation, findings=[*validation.findings, *refusal.findings])
    return validation


def become_selftest(validation: Validation, compile_cache: Path) -> NoReturn:
    """Replace this process with the self-test, which starts an entrypoint of its own on random weights."""
    if (order := validation.order) is None or not validation.ok:
        raise Refusal(*validation.findings)
    selftest_mod(order.name, order.recipe)
    command = [sys.executable, "-P", "-m", "sparkserve_mods.selftest", str(compile_cache)]
    os.execve(sys.executable, command, {**validation.env, SPEC_VARIABLE: order.encode()})


def _announce(folder: Path) -> None:
    if user.in_our_container():
        from sparkserve.container.health import STATE_LINK

        STATE_LINK.unlink(missing_ok=True)
        STATE_LINK.symlink_to(folder)

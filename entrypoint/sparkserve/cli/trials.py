"""The trials of `sparkserve tune`: plan them all, then have the host boot each and the probe measure it."""

import argparse
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from sparkserve import __version__
from sparkserve.base.entries import Entry, Source, shown
from sparkserve.base.findings import Refusal, refuse
from sparkserve.cli.bench import settings_of
from sparkserve.cli.live import live_progress
from sparkserve.cli.output import say
from sparkserve.cli.serving import boot_progress
from sparkserve.cli.set import WITHOUT_EFFECT
from sparkserve.cli.target import find_target
from sparkserve.host import fetch, servers
from sparkserve.host.control import Show, start_server
from sparkserve.host.history import StoredLaunch
from sparkserve.host.loan import as_trial, is_serving
from sparkserve.plan.launch import Launch, Plan
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request
from sparkserve.probe.smoke import CAPABILITIES
from sparkserve.probe.tuning.trial import Trial, measure


@dataclass(frozen=True)
class Candidate:
    values: Mapping[str, str]
    request: Request
    plan: Plan
    trial: Trial
    """Not yet measured. If the plan is refused, it says why."""

    def in_round(self, number: int) -> "Candidate":
        return replace(self, trial=self.trial.model_copy(update={"round": number}))

    def is_served_by(self, running: StoredLaunch | None) -> bool:
        if not (running and self.plan.ok and is_serving(running)):
            return False
        return _essence(running.unplaced or running.launch) == _essence(self.plan.accepted())


def _essence(launch: Launch) -> str:
    """All that tells one trial's server from another's, without secrets."""
    parts = [launch.recipe.model_dump(), launch.supervision.model_dump(), [n.as_json() for n in launch.nodes]]
    return json.dumps(parts, sort_keys=True, default=str)


def plan_trials(request: Request, args: argparse.Namespace) -> list[Candidate]:
    """Plan every combination in every round, and refuse a tuning that could show nothing."""
    base, candidates = make_plan(request), []
    able = base.launch.recipe.capabilities if base.launch else ()
    if able and set(able).isdisjoint(CAPABILITIES):
        message = f"{base.name} does not chat, so `bench` could not measure its trials"
        raise refuse("not-a-chat-model", message, "Name a chat model.")
    method = [__version__, args.native, asdict(settings_of(args)), args.extra_body]
    for values in args.combinations:
        entries = [Entry(name, value, "--try", Source.OVERRIDE) for name, value in values.items()]
        own = as_trial(replace(request, entries=[*request.entries, *entries]))
        plan, visible = make_plan(own), {name: shown(name, value) for name, value in values.items()}
        if idle := [f for f in plan.findings if f.code in WITHOUT_EFFECT and f not in base.findings]:
            raise Refusal(*(replace(finding, level="error") for finding in idle))
        essence = _essence(plan.accepted()) if plan.ok else None
        trial = Trial(
            values=visible,
            key=hashlib.sha256(json.dumps([visible, essence, method], sort_keys=True).encode()).hexdigest(),
            is_current=base.ok and essence == _essence(base.accepted()),
            findings=[finding for finding in plan.findings if finding.level == "error"],
        )
        candidates.append(Candidate(values, own, plan, trial))
    accepted = [_essence(each.plan.accepted()) for each in candidates if each.plan.ok]
    if not accepted:
        raise Refusal(*dict.fromkeys(finding for each in candidates for finding in each.plan.findings))
    if len(accepted) > 1 and len(set(accepted)) == 1:
        message = f"every value of {', '.join(args.combinations[0])} starts the same server"
        raise refuse("no-effect", message, f"`sparkserve show {args.recipe}` lists the settings.")
    again = [each.in_round(n) for n in range(2, args.rounds + 1) for each in candidates if each.plan.ok]
    return candidates + again


def _launchable(candidate: Candidate) -> tuple[Launch, Request]:
    """Check the plan against the recipe's own image, if it has one, as `run` does."""
    launch, request = candidate.plan.accepted(), candidate.request
    if launch.recipe.needs_container:
        request = fetch.look_at_image(request, launch, starting=True, afresh=False, say=say)
        launch = make_plan(request).accepted()
    return launch, request


def run_trial(candidate: Candidate, args: argparse.Namespace) -> tuple[Trial, bool]:
    """Boot and measure one trial. Also returns whether it got as far as a boot, which is dear to repeat."""
    trial, name, booted = candidate.trial, candidate.plan.name, False

    @contextmanager
    def progress() -> Iterator[Show]:
        nonlocal booted
        booted = True
        with boot_progress() as show:
            yield show

    try:
        serving = start_server(
            *_launchable(candidate), say=say, want_native=args.native, progress=progress, roll_back=False
        )
        trial = trial.model_copy(update={"boot_s": sum(serving.state.times.values())})
        trial = measure(trial, find_target(args), settings_of(args), live_progress)
    except Refusal as refusal:
        if any(finding.code == "cancelled" for finding in refusal.findings):
            raise
        return trial.with_findings(*refusal.findings), booted
    if (state := servers.look_up(name).state) and state.status in ("stopping", "stopped"):
        raise refuse("cancelled", f"`sparkserve stop` ended the tuning of {name}", "Run it again to resume.")
    return trial, booted

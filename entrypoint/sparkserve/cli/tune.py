"""`sparkserve tune`"""

import argparse
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, error
from sparkserve.cli.comparing import conclude
from sparkserve.cli.options import request_from
from sparkserve.cli.output import agrees, is_interactive, print_findings, print_json, say
from sparkserve.cli.probing import check_writable, write
from sparkserve.cli.serving import boot_progress, handle_endings
from sparkserve.cli.trials import Candidate, plan_trials, run_trial
from sparkserve.cli.tune_options import configure as configure
from sparkserve.cli.tune_options import parse as parse
from sparkserve.host import servers
from sparkserve.host.history import StoredLaunch
from sparkserve.host.loan import borrowing, to_give_back
from sparkserve.probe.tuning.display import ranking_markdown, ranking_plot
from sparkserve.probe.tuning.journal import Journal, estimate, read_journal
from sparkserve.probe.tuning.ranking import METRICS, Ranking, rank
from sparkserve.probe.tuning.trial import Trial
from sparkserve.recipes.kept import keep_values

_JOURNAL = "tuning.json"


@dataclass
class _Tuning:
    args: argparse.Namespace
    candidates: list[Candidate]
    path: Path
    last: Journal
    last_boot_s: float | None
    done: dict[tuple[str, int], Trial] = field(default_factory=dict)
    """By slot."""

    def label(self, trial: Trial) -> str:
        return f"{trial}" + (f", round {trial.round}" if self.args.rounds > 1 else "")

    def resume(self) -> None:
        """Take over what needs no boot: a refused plan, and a trial of an interrupted tuning."""
        for candidate in self.candidates:
            if not candidate.plan.ok:
                self.done[candidate.trial.slot] = candidate.trial
                say(f"{candidate.trial} is refused: {candidate.trial.findings[0].message}")
            elif trial := self.last.resumed(candidate.trial):
                self.done[trial.slot] = trial
                say(f"{self.label(trial)} is taken from the interrupted tuning.")

    def pending(self, earlier: StoredLaunch | None) -> list[Candidate]:
        """The trials still to run. One that is serving already goes first, which spares its boot."""
        failed = {trial.key for trial in self.done.values() if not trial.is_measured}
        left = [each for each in self.candidates if each.trial.slot not in self.done]
        left = [each for each in left if each.trial.key not in failed]
        return sorted(left, key=lambda each: (each.trial.round, not each.is_served_by(earlier)))

    def time_left(self, earlier: StoredLaunch | None) -> str:
        left = self.pending(earlier)
        boots = len(left) - any(each.is_served_by(earlier) for each in left[:1])
        seen = [*self.last.trials, *self.done.values()]
        return estimate(len(left), boots + bool(earlier and boots), seen, self.last_boot_s)

    def run(self, earlier: StoredLaunch | None) -> None:
        saved = [] if self.last.finished else list(self.last.trials)
        for candidate in self.pending(earlier):
            if candidate not in (left := self.pending(None)):
                continue  # it failed in an earlier round
            say(f"\n{self.time_left(earlier)}")
            say(f"Trial {len(self.done) + 1} of {len(self.done) + len(left)}: {self.label(candidate.trial)}")
            trial, booted = run_trial(candidate, self.args)
            self.done[trial.slot] = trial
            if booted:
                saved.append(trial)
                Journal(trials=saved).save(self.path)
            print_findings(trial.findings)
        Journal(finished=True, trials=saved).save(self.path)

    def ranking(self) -> Ranking:
        trials = [self.done[each.trial.slot] for each in self.candidates if each.trial.slot in self.done]
        return rank(trials, METRICS[self.args.rank_by])


def _prepare(args: argparse.Namespace) -> tuple[str, _Tuning]:
    for path in filter(None, (args.save, args.plot)):
        check_writable(path)
    request = request_from(args, args.recipe, args.passthrough)
    server = servers.look_up(request.name)
    args.native = args.native or (server.running and server.mode == "native")
    request = replace(request, solo=args.solo, image="no-docker" if args.native else "unseen")
    candidates, path = plan_trials(request, args), server.folder / _JOURNAL
    print_findings(dict.fromkeys(f for each in candidates if each.plan.ok for f in each.plan.findings))
    last_boot_s = sum(server.state.last_times.values()) if server.state else None
    return request.name, _Tuning(
        args, candidates, path, Journal() if args.fresh else read_journal(path), last_boot_s
    )


def _dry_run(tuning: _Tuning, name: str) -> int:
    earlier = to_give_back(name)
    pending, time = [each.trial for each in tuning.pending(earlier)], tuning.time_left(earlier)
    if tuning.args.json:
        print_json({"trials": [trial.values for trial in pending], "estimate": time})
    else:
        print("\n".join([*map(tuning.label, pending), time]))
    return 0


def _show(ranking: Ranking, name: str, args: argparse.Namespace) -> None:
    """Write the files and print the table, before the long wait for the earlier server."""
    if args.save and ranking.standings:
        write(args.save, json.dumps(ranking.as_json()) + "\n")
    if args.plot and ranking.standings:
        write(args.plot, ranking_plot(ranking, name))
    if not args.json:
        print(ranking_markdown(ranking), flush=True)


def _offer(ranking: Ranking, candidates: Sequence[Candidate], args: argparse.Namespace) -> None:
    if not (ranking.is_worth_keeping and ranking.winner):
        return
    winner = next(each for each in candidates if each.trial.key == ranking.winner.trial.key)
    agreed = args.keep
    if not (agreed or args.json) and is_interactive():
        agreed = agrees(f"Keep {winner.trial} for {winner.plan.name}?")
    if agreed:
        path = keep_values(winner.plan.name, winner.values, winner.request.folder)
        say(f"{winner.trial} is kept in {path}. It takes effect at the next `sparkserve run {args.recipe}`.")
    else:
        words = [f"{name}={value}" for name, value in winner.trial.values.items()]
        say(f"To keep the winner: sparkserve set {shlex.join([args.recipe, *words])}")


def execute(args: argparse.Namespace) -> int:
    name, tuning = _prepare(args)
    tuning.resume()
    if args.dry_run:
        return _dry_run(tuning, name)
    handle_endings(detach=False)
    findings: list[Finding] = []
    try:
        with borrowing(name, say=say, progress=boot_progress) as earlier:
            try:
                tuning.run(earlier)
            except KeyboardInterrupt:
                findings.append(error("interrupted", "the tuning was interrupted", "Run it again to resume."))
            _show(tuning.ranking(), name, args)
    except Refusal as refusal:
        findings += refusal.findings
    ranking = tuning.ranking()
    if ranking.winner is None and not findings:
        fix = "Remove the causes above. `sparkserve logs --explain` reads a boot's log."
        findings.append(error("no-winner", "no trial was measured without a flaw", fix))
    if args.json:
        print_json(ranking.as_json() | {"findings": [finding.as_json() for finding in findings]})
    if not findings:
        _offer(ranking, tuning.candidates, args)
    return conclude(findings)

"""A ranking as Markdown and as a picture."""

from sparkserve.probe.markdown import HEADINGS, escape, flag_notes, literal, number, table, verdict_text
from sparkserve.probe.plot import Row, draw
from sparkserve.probe.tuning.ranking import Ranking, Standing, results_of
from sparkserve.probe.tuning.trial import Trial

_BAR_CELLS = 16


def _unit(ranking: Ranking) -> str:
    return "round" if ranking.by_rounds else "run"


def _why_unranked(trial: Trial) -> str:
    first = next((finding for finding in trial.findings if finding.level == "error"), None)
    if first is None:
        return "it lacks this figure in a case that all trials share"
    return f"in round {trial.round}, " * (trial.round > 1) + f"{escape(first.message)} ({first.code})"


def _row(ranking: Ranking, place: int, standing: Standing) -> list[str]:
    metric, judged, trial = ranking.metric, standing.against_first, standing.trial
    low, high = (number(metric, pick(standing.runs)) for pick in (min, max))
    cells = round(_BAR_CELLS * standing.figure / max(each.figure for each in ranking.standings))
    flags = dict.fromkeys(flag for result in results_of(trial, metric).values() for flag in result.flags)
    notes = ["current" * trial.is_current, standing.flaw, *flags]
    return [
        str(place),
        literal(str(trial)),
        number(metric, standing.figure) + (f" ({low}-{high})" if low != high else ""),
        "█" * cells,
        f"{judged.change:+.1%}, {verdict_text(judged, _unit(ranking))}" if judged else "",
        "not scored" if standing.loss is None else f"{standing.loss:.4f}",
        "; ".join(filter(None, notes)),
    ]


def _conclusion(ranking: Ranking) -> str:
    if (winner := ranking.winner) is None:
        return "There is no winner: every trial has a flaw."
    name, unit = literal(str(winner.trial)), _unit(ranking)
    if winner.trial.is_current:
        return "No trial beats the current settings."
    if not ranking.is_worth_keeping:
        return f"{name} is first, but these {unit}s do not tell it from the current settings."
    rivals = [each.against_first for each in ranking.standings if not each.flaw and each.against_first]
    if not rivals:
        return f"{name} wins, as the only trial that was measured and has no flaw."
    if all(judged.verdict == "worse" for judged in rivals):
        doubt = (
            " Each trial had one boot, and two boots of the same settings differ too: --rounds 3 tests that."
        )
        return f"{name} wins.{'' if ranking.by_rounds else doubt}"
    return f"{name} is first, but these {unit}s do not tell it from every other trial."


def ranking_markdown(ranking: Ranking) -> str:
    parts = ["No trial could be ranked."]
    if standings := ranking.standings:
        headings = ("#", "trial", HEADINGS[ranking.metric], "", "against the first", "loss", "notes")
        cases = escape("; ".join(map(str, ranking.cases)))
        over = "over the geometric mean of" if len(ranking.cases) > 1 else "on"
        results = [result for each in standings for result in results_of(each.trial, ranking.metric).values()]
        parts = [
            table(headings, [_row(ranking, place, each) for place, each in enumerate(standings, 1)]),
            f"Median (lowest-highest) of the {_unit(ranking)}s, {over}: {cases}.",
            *flag_notes(results),
            _conclusion(ranking),
        ]
    if ranking.unranked:
        lines = [f"- {literal(str(trial))}: {_why_unranked(trial)}" for trial in ranking.unranked]
        parts.append("\n".join(["Not ranked:", "", *lines]))
    return "\n\n".join(parts)


def ranking_plot(ranking: Ranking, recipe: str) -> str:
    """Draw each case's trials together, in the order of the ranking."""
    rows = []
    for case in ranking.cases:
        for place, each in enumerate(ranking.standings, 1):
            label = f"{place}. {each.trial}" + (f": {case}" if len(ranking.cases) > 1 else "")
            rows.append(Row(label, results_of(each.trial, ranking.metric)[case], marked=bool(each.flaw)))
    rows += [Row(f"not ranked: {trial}", None) for trial in ranking.unranked]
    shown = "; the bars show the first round" if ranking.by_rounds else ""
    return draw(f"Tuning {recipe}", f"Ranked by {HEADINGS[ranking.metric]}{shown}", rows)

"""One line about each recipe, for `sparkserve list` and the documentation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkserve.base.findings import Finding, Refusal, warning
from sparkserve.engines.known import ENGINES
from sparkserve.recipes.catalogue import catalogue, load_recipe
from sparkserve.recipes.schema import Recipe

COLUMNS = ("Recipe", "Nodes", "Size", "Context", "Evidence")
TABLE_START, TABLE_END = "<!-- Written by scripts/generate.py -->", "<!-- End of the generated table -->"
_EVIDENCE = {
    "served-on-cpu": "served on a CPU",
    "kernels-on-h100": "kernels checked on a Hopper GPU",
    "engine-on-gpu": "random weights served on an H200",
    "reported": "reported by others",
    "run-on-spark": "run on a Spark",
}
_STAND_IN = "its format tested on a CPU with a tiny model"


@dataclass(frozen=True)
class Summary:
    name: str
    recipe: Recipe

    @property
    def context(self) -> Any:
        if "MAX_MODEL_LEN" in self.recipe.settings:
            return self.recipe.setting("MAX_MODEL_LEN").default
        length = self.recipe.args.get("max-model-len")
        return int(length) if isinstance(length, str) and length.isdecimal() and len(length) < 12 else length

    @property
    def evidence(self) -> list[str]:
        """What has run, in a few words each. A CPU has served only a stand-in for a GPU recipe's model."""
        words = _EVIDENCE | ({"served-on-cpu": _STAND_IN} if self.recipe.device == "gpu" else {})
        words["flags-accepted"] = f"flags accepted by {ENGINES[self.recipe.engine].title}"
        return list(dict.fromkeys(words[item.kind] for item in self.recipe.evidence))

    def cells(self) -> tuple[str, ...]:
        size, context = self.recipe.model.size_gb, self.context
        return (
            self.name,
            str(self.recipe.nodes),
            f"{size:g} GB" if size else "unknown",
            f"{context:,}" if isinstance(context, int) else str(context or "the model's"),
            "; ".join(self.evidence) or "none",
        )

    def as_json(self) -> dict[str, Any]:
        recipe = self.recipe
        return {
            "name": self.name,
            "description": recipe.description,
            "model": recipe.model.repo,
            "nodes": recipe.nodes,
            "size_gb": recipe.model.size_gb,
            "context": self.context,
            "evidence": [item.model_dump() for item in recipe.evidence],
        }


def summaries(folder: Path | None = None) -> tuple[list[Summary], list[Finding]]:
    found, findings = [], []
    for name, path in catalogue(folder).items():
        try:
            found.append(Summary(name, load_recipe(path).recipe))
        except Refusal as refusal:
            message = f"{name} is left out: {refusal.findings[0].message}"
            findings.append(warning("bad-recipe", message, f"Run `sparkserve check {name}`."))
    return found, findings


def catalogue_table() -> str:
    """The shipped recipes in Markdown, between the marks that `scripts/generate.py` looks for."""
    found, findings = summaries()
    if findings:
        raise Refusal(*findings)
    rows = [("Recipe", "What it serves", *COLUMNS[1:]), ("---",) * (len(COLUMNS) + 1)]
    for summary in found:
        link = f"[`{summary.name}`](../recipes/{summary.name}.yaml)"
        rows.append((link, summary.recipe.description or "", *summary.cells()[1:]))
    return "\n".join([TABLE_START, *(f"| {' | '.join(row)} |" for row in rows), TABLE_END])

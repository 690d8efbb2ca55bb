"""`extends: NAME`: lay a recipe over another, so that it holds only what differs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sparkserve.base.yamlfile import Document, KeyPath

KEY = "extends"
MAX_LEVELS = 8

# What is known of one deployment says nothing of another.
_NOT_INHERITED = ("description", "evidence")
# With another value here, the part is another thing: a revision or a size must not carry over to it.
_IDENTITY = {"model": "repo", "drafter": "repo", "image": "name"}


@dataclass(frozen=True)
class Extended(Document):
    """A document whose lines come from several files."""

    labels: Mapping[KeyPath, str] = field(default_factory=dict)
    """The file of each line that is not this document's own."""

    def where(self, *path: str | int) -> str:
        while path and path not in self.lines:
            path = path[:-1]
        return (
            f"{self.labels[path]}, line {self.lines[path]}" if path in self.labels else super().where(*path)
        )


def laid_over(base: Document, own: Document) -> Extended:
    older = base.labels if isinstance(base, Extended) else {}
    labels = {path: older.get(path, base.label) for path in base.lines if path not in own.lines}
    lines = {**base.lines, **own.lines}
    for name, value in own.data["settings"].items() if isinstance(own.data.get("settings"), dict) else ():
        if not isinstance(value, dict):  # a bare value is the new default
            labels.pop(("settings", name, "default"), None)
            lines.pop(("settings", name, "default"), None)
    data, spelt = _merged(base.data, own.data), _merged(base.spelt, own.spelt)
    return Extended(own.label, data, lines, own.duplicates, own.blocks, spelt, labels)


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = {key: value for key, value in below.items() if key not in _NOT_INHERITED}
    merged["description"] = f"Based on {above[KEY]}"
    for key, value in above.items():
        if value is not None or key in ("drafter", "image"):  # an emptied `args:` must not drop the parsers
            merged[key] = _part(key, merged.get(key), value)
    del merged[KEY]
    return merged


def _part(key: str, below: Any, above: Any) -> Any:
    if key == "image" and isinstance(below, str):
        below = {"name": below}
    if not isinstance(above, dict) or key not in ("args", "env", "settings", *_IDENTITY):
        return above
    if not isinstance(below, dict):
        below = {}
    if (identity := _IDENTITY.get(key)) and above.get(identity, below.get(identity)) != below.get(identity):
        below = {}
    if key == "args":
        replaced = set(map(_flag, above))
        below = {name: value for name, value in below.items() if _flag(name) not in replaced}
    if key == "settings":
        above = {name: _setting(below.get(name), value) for name, value in above.items()}
    return {name: value for name, value in (below | above).items() if value is not None}


def _flag(name: str) -> str:
    return name.replace("_", "-").lstrip("-").removeprefix("no-")


def _setting(below: Any, above: Any) -> Any:
    """A new default keeps the setting's description and limits, and new limits keep its default."""
    if below is None or above is None or not (isinstance(below, dict) or isinstance(above, dict)):
        return above
    old, new = (each if isinstance(each, dict) else {"default": each} for each in (below, above))
    return old | new

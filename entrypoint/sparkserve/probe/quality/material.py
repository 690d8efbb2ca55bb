"""What a model is evaluated on: our fixed texts, or the user's own texts and prompts."""

import hashlib
import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sparkserve.base.console import say
from sparkserve.base.files import read_text
from sparkserve.base.findings import Refusal, refuse
from sparkserve.probe.results import parse_json
from sparkserve.probe.text import excerpt

MAX_ENTRIES = 2000
_PASSAGE_CHARACTERS = 2000
_SHAPE = 'Write one object a line: {"prompt": "...", "expect": "..."} or {"text": "..."}.'
_CAUSES = {"string_pattern_mismatch": "it is blank", "extra_forbidden": "no such key"}


@dataclass(frozen=True)
class Text:
    name: str
    kind: str
    text: str


@dataclass(frozen=True)
class Question:
    name: str
    prompt: str
    expect: str | None
    """Words that a right answer holds. Without them the answer is only kept."""


@dataclass(frozen=True)
class Material:
    texts: list[Text] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    text: str | None = Field(None, pattern=r"\S")
    prompt: str | None = Field(None, pattern=r"\S")
    expect: str | None = Field(None, pattern=r"\S")


def fixed_texts() -> list[Text]:
    kinds = tomllib.loads(Path(__file__).with_name("texts.toml").read_text(encoding="utf-8"))
    return [Text(name, kind, text) for kind, texts in kinds.items() for name, text in texts.items()]


def _passages(text: str) -> Iterator[str]:
    """Cut a text into passages, at a line's end or a space where there is one."""
    while len(text) > _PASSAGE_CHARACTERS * 1.25:
        half = _PASSAGE_CHARACTERS // 2
        cuts = (text.rfind(mark, half, _PASSAGE_CHARACTERS) + 1 for mark in ("\n", " "))
        cut = next(filter(None, cuts), _PASSAGE_CHARACTERS)
        yield text[:cut]
        text = text[cut:]
    yield text


def _entries(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """Yield each value of one JSON array, or of JSON lines, after its place in the file."""
    is_array = text.lstrip().startswith("[")
    for number, part in enumerate([text] if is_array else map(str.strip, text.split("\n")), 1):
        try:
            if is_array:
                yield from ((f"entry {place}", each) for place, each in enumerate(parse_json(part), 1))
            elif part:
                yield f"line {number}", parse_json(part)
        except json.JSONDecodeError as problem:
            place = f"line {number + problem.lineno - 1}"
            raise _bad(path, place, f"not JSON: {problem.msg}") from None
        except ValueError as problem:
            raise _bad(path, f"line {number}", str(problem)) from None


def _bad(path: Path, place: str, cause: str) -> Refusal:
    return refuse("bad-prompts", f"{path}, {place}: {excerpt(cause)}", _SHAPE)


def _question(prompt: str, expect: str | None) -> Question:
    """Name it by its content, so that `compare` pairs like with like however the file was edited."""
    digest = hashlib.sha256(json.dumps([prompt, expect]).encode()).hexdigest()
    return Question(f"{excerpt(prompt, 60)} ({digest[:8]})", prompt, expect)


def _from_json(path: Path, text: str) -> Material:
    material = Material()
    for count, (place, value) in enumerate(_entries(path, text), 1):
        if count > MAX_ENTRIES:
            raise refuse("bad-prompts", f"{path} has more than {MAX_ENTRIES:,} entries", "Split the file.")
        if not isinstance(value, dict):
            raise _bad(path, place, "it is not an object")
        try:
            entry = _Entry.model_validate(value)
        except ValidationError as problem:
            first = problem.errors()[0]
            cause = _CAUSES.get(first["type"], first["msg"])
            raise _bad(path, place, ": ".join([*map(str, first["loc"]), cause])) from None
        if entry.prompt and not entry.text:
            material.questions.append(_question(entry.prompt, entry.expect))
        elif entry.text and not (entry.prompt or entry.expect):
            material.texts.append(Text(place, "own", entry.text))
        else:
            raise _bad(path, place, "it needs either `prompt` or `text`, and `expect` goes with `prompt`")
    return material


def read_material(path: Path) -> Material:
    """Read entries from a `.jsonl`, `.ndjson` or `.json` file, and take any other file as text to score."""
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        material = _from_json(path, text)
    else:
        passages = (passage for passage in _passages(text.strip()) if passage.strip())
        material = Material(
            [Text(f"passage {number}", "own", each) for number, each in enumerate(passages, 1)]
        )
        if material.texts:
            say(f"{path} is scored as one text. Questions to ask go in a .jsonl file.")
    if not (material.texts or material.questions):
        raise refuse("bad-prompts", f"{path} is empty", _SHAPE)
    return material

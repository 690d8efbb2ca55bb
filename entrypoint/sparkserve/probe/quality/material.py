"""What a model is evaluated on: our fixed texts, or the user's own texts and prompts."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sparkserve.base.files import read_text
from sparkserve.base.findings import Refusal, refuse
from sparkserve.probe.results import parse_json
from sparkserve.probe.text import excerpt

MAX_ENTRIES = 2000
_PASSAGE_CHARACTERS = 2000
_SHAPE = 'Write one object a line: {"prompt": "...", "expect": "..."} or {"text": "..."}.'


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


class _Line(BaseModel):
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


def _from_lines(path: Path, text: str) -> Material:
    def bad(cause: str) -> Refusal:
        return refuse("bad-prompts", f"{path}, line {number}: {excerpt(cause)}", _SHAPE)

    material = Material()
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            entry = _Line.model_validate(parse_json(line.strip()))
        except ValidationError as problem:
            first = problem.errors()[0]
            blank = first["type"] == "string_pattern_mismatch"
            raise bad(
                ": ".join([*map(str, first["loc"]), "it is blank" if blank else first["msg"]])
            ) from None
        except ValueError as problem:
            raise bad(f"not JSON: {problem}") from None
        if entry.prompt and not entry.text:
            material.questions.append(
                Question(f"{number}: {excerpt(entry.prompt, 60)}", entry.prompt, entry.expect)
            )
        elif entry.text and not (entry.prompt or entry.expect):
            material.texts.append(Text(f"line {number}", "own", entry.text))
        else:
            raise bad("it needs either `prompt` or `text`, and `expect` goes with `prompt`")
        if len(material.texts) + len(material.questions) > MAX_ENTRIES:
            raise refuse("bad-prompts", f"{path} has more than {MAX_ENTRIES:,} entries", "Split the file.")
    return material


def read_material(path: Path) -> Material:
    """Read JSON lines from a `.jsonl` or `.json` file, and take any other file as text to score."""
    text = read_text(path)
    if not text.strip():
        raise refuse("bad-prompts", f"{path} is empty", _SHAPE)
    if path.suffix.lower() in (".jsonl", ".json"):
        return _from_lines(path, text)
    passages = (passage for passage in _passages(text.strip()) if passage.strip())
    return Material([Text(f"passage {number}", "own", each) for number, each in enumerate(passages, 1)])

"""Checks of the models that do not chat: embedders, rerankers, and those that only continue a text."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from sparkserve.base.findings import Refusal
from sparkserve.probe.examiner import Examiner, Failed

_QUESTION = "What is the capital of France?"
_TEXTS = (
    "A violin has four strings and is played with a bow.",
    "Paris is the capital and the largest city of France.",
    "Bake the bread for forty minutes, then let it cool on a rack before you cut it into slices.",
)
_ANSWER = 1
_SAME = 0.99
"""The least cosine of two vectors for one text. Batches of other shapes round differently in 16 bits."""
_BAD_LOAD = "The weights loaded wrongly, or the pooling (--pooler-config) is not the model's own."
_Shape = TypeVar("_Shape", bound=BaseModel)


class _Vector(BaseModel):
    index: int
    embedding: list[FiniteFloat] = Field(min_length=1)


class _Vectors(BaseModel):
    data: list[_Vector]


class _Score(BaseModel):
    index: int
    relevance_score: FiniteFloat


class _Ranking(BaseModel):
    results: list[_Score]


class _Text(BaseModel):
    text: str


class _Completion(BaseModel):
    choices: list[_Text] = Field(min_length=1)


async def _post(examiner: Examiner, route: str, body: Mapping[str, Any], shape: type[_Shape]) -> _Shape:
    try:
        return shape.model_validate_json(await examiner.client.post(route, body))
    except Refusal as refusal:
        cause = f"The server has no /v1/{route} for this model, or its engine failed. Read its log."
        raise Failed(refusal.findings[0].message, cause) from None
    except ValidationError as invalid:
        first = invalid.errors()[0]
        where = ".".join(map(str, first["loc"]))
        seen = f"the answer is not usable ({examiner.client.quote(where)}: {first['msg']})"
        raise Failed(seen, f"If it holds NaN, try --dtype float32. Otherwise: {_BAD_LOAD}") from None


def _require_each_once(indexes: list[int], count: int) -> None:
    if sorted(indexes) != list(range(count)):
        seen = f"{count} texts got answers with the indexes {indexes[:10]}"
        raise Failed(seen, "The server or a proxy drops or repeats parts of a batch.")


async def _embed(examiner: Examiner, *texts: str) -> list[list[float]]:
    """The texts' vectors, each of length one."""
    data = (await _post(examiner, "embeddings", {"input": texts}, _Vectors)).data
    _require_each_once([each.index for each in data], len(texts))
    vectors = [each.embedding for each in sorted(data, key=lambda each: each.index)]
    lengths = [math.hypot(*vector) for vector in vectors]
    if len(set(map(len, vectors))) > 1 or not all(0 < length < math.inf for length in lengths):
        raise Failed("the vectors differ in size, or one is all zeros", _BAD_LOAD)
    return [[value / length for value in vector] for vector, length in zip(vectors, lengths, strict=True)]


def _cosine(first: list[float], second: list[float]) -> float:
    return sum(a * b for a, b in zip(first, second, strict=False))


def _require_answer_first(scores: list[float], cause: str) -> str:
    best_other = max(score for index, score in enumerate(scores) if index != _ANSWER)
    seen = f"the answer to a question scores {scores[_ANSWER]:.3g}, and other texts at most {best_other:.3g}"
    if scores[_ANSWER] <= best_other:
        raise Failed(seen, cause)
    return seen


async def embedding(examiner: Examiner) -> str:
    question, *texts = await _embed(examiner, _QUESTION, *_TEXTS)
    seen = _require_answer_first([_cosine(question, text) for text in texts], _BAD_LOAD)
    return f"{len(question)} dimensions; {seen}"


async def embedding_batch(examiner: Examiner) -> str:
    together = await _embed(examiner, *_TEXTS)
    alone = [(await _embed(examiner, text))[0] for text in _TEXTS]
    least = min(map(_cosine, together, alone))
    seen = f"a text alone and in a batch has a cosine of {least:.4f} or more"
    if least < _SAME:
        raise Failed(seen, "Attention leaks between the texts of a batch, or their order is lost.")
    return seen


async def rerank(examiner: Examiner) -> str:
    results = (await _post(examiner, "rerank", {"query": _QUESTION, "documents": _TEXTS}, _Ranking)).results
    _require_each_once([each.index for each in results], len(_TEXTS))
    scores = [each.relevance_score for each in sorted(results, key=lambda each: each.index)]
    return _require_answer_first(scores, "The weights loaded wrongly, or the model lacks its score template.")


async def completion(examiner: Examiner) -> str:
    body = {"prompt": "Monday, Tuesday, Wednesday,", "max_tokens": 8, "temperature": 0}
    text = (await _post(examiner, "completions", body, _Completion)).choices[0].text
    seen = f"the days of the week go on with {examiner.quote(text)}"
    if "thursday" not in text.lower():
        raise Failed(seen, "The weights loaded wrongly, or the tokenizer does not belong to the model.")
    return seen

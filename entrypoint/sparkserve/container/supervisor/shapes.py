"""Lists the warm-up requests: one of each shape for which the engine may compile a kernel of its own."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sparkserve.flags.values import size
from sparkserve.plan.launch import flag_value

_SPARSE_FROM = 2048
"""Past this many tokens DeepSeek-V4's indexer has to choose, with kernels that shorter prompts never run."""
_NEW_TOKENS = 8
_EVERY_BATCH_UP_TO = 16
_TOKENS = range(32, 128)
"""Every vocabulary has these ids."""
_SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 20}
# One request each: a server may refuse some, as with a drafter, and top-p and top-k have a kernel each.
_SAMPLING: dict[str, dict[str, Any]] = {
    "the model's own sampling": {"temperature": None},
    "temperature": {"temperature": 0.8, "top_p": 1, "top_k": 0},
    "top-p": _SAMPLED | {"top_k": 0},
    "top-k": _SAMPLED | {"top_p": 1},
    "a seed": _SAMPLED | {"seed": 1},
    "penalties": _SAMPLED | {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1},
    "min-p": _SAMPLED | {"min_p": 0.05},
    "a logit bias": {"logit_bias": {"32": 1}},
}
_SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}}


@dataclass(frozen=True)
class Limits:
    """The sizes that bound the warm-up requests. The defaults are vLLM's own on a GB10."""

    sequences: int = 256
    chunk: int = 2048

    @classmethod
    def of(cls, argv: Sequence[str]) -> "Limits":
        flags = {"sequences": "--max-num-seqs", "chunk": "--max-num-batched-tokens"}
        given = {name: flag_value(argv, flag) for name, flag in flags.items()}
        return cls(**{name: size(text) for name, text in given.items() if text and text != "None"})


Request = tuple[str, dict[str, Any]]
"""A path, and a body without the model's name."""


@dataclass(frozen=True)
class Shape:
    name: str
    requests: Sequence[Request]
    """Sent at once."""


def _lengths(longest: int) -> list[int]:
    """Choose the lengths to warm up.

    Kernels are specialised by size class and by divisibility: so powers of two, and odd sizes between.
    """
    powers = [1 << exponent for exponent in range(longest.bit_length())]
    return sorted({longest, *(n for power in powers for n in (power, power * 3 // 2 | 1) if n <= longest)})


def _batches(most: int) -> list[int]:
    return sorted({*range(2, min(most, _EVERY_BATCH_UP_TO) + 1), *_lengths(most)} - {1})


class _Prompts:
    """Random prompts, so that none hits the prefix cache by accident."""

    def __init__(self, limits: Limits, room: int) -> None:
        self._random, self._room = random.Random(0), room
        self.lengths = _lengths(min(limits.chunk, room))
        self.long = self.new(max(limits.chunk, _SPARSE_FROM) + 301)

    def new(self, length: int) -> list[int]:
        return self._random.choices(_TOKENS, k=min(length, self._room))

    def several(self, count: int) -> list[list[int]]:
        return [self.new(5 + number % 7) for number in range(count)]

    def continued(self) -> list[int]:
        """The long prompt with another end."""
        end = self.new(min(37, len(self.long) // 2))
        return self.long[: len(self.long) - len(end)] + end


def pooling_shapes(limits: Limits, context: int) -> Iterator[Shape]:
    prompts = _Prompts(limits, context - 1 or 1)
    for length in sorted({*prompts.lengths, len(prompts.long)}):
        yield Shape(f"an input of length {length}", [("/pooling", {"input": prompts.new(length)})])
    for count in _batches(limits.sequences):
        yield Shape(f"{count} inputs at once", [("/pooling", {"input": prompts.several(count)})])


def generation_shapes(limits: Limits, context: int) -> Iterator[Shape]:
    new_tokens = max(min(_NEW_TOKENS, context // 2), 1)
    prompts = _Prompts(limits, max(context - new_tokens, 1))

    def completion(prompt: object, **options: Any) -> Request:
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        return "/v1/completions", body | options

    def chat(**options: Any) -> Request:
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": new_tokens}
        return "/v1/chat/completions", body | options

    for length in prompts.lengths:
        yield Shape(f"a prompt of length {length}", [completion(prompts.new(length))])
    yield Shape(f"a long prompt, of length {len(prompts.long)}", [completion(prompts.long)])
    yield Shape("a prefix-cache hit", [completion(prompts.continued())])
    yield Shape("a sampled request", [completion(prompts.new(9), **_SAMPLED)])
    for count in _batches(limits.sequences):
        yield Shape(f"{count} greedy requests at once", [completion(prompts.several(count))])
        yield Shape(f"{count} sampled requests at once", [completion(prompts.several(count), **_SAMPLED)])
    if limits.sequences > 1:
        others = min(limits.sequences, _EVERY_BATCH_UP_TO) - 1
        mixed = [
            completion(prompts.several(others), **_SAMPLED),
            completion(prompts.new(len(prompts.long))),
        ]
        yield Shape("a long prompt beside short ones", mixed)
        yield Shape("two long contexts at once", [completion([prompts.continued(), prompts.continued()])])
    for name, options in _SAMPLING.items():
        yield Shape(name, [completion(prompts.new(9), **options)])
    for count in (0, 1, 2, 5, 10, 20):
        yield Shape(f"{count} logprobs", [completion(prompts.new(9), logprobs=count)])
    yield Shape("sampled logprobs", [completion(prompts.new(9), logprobs=1, **_SAMPLED)])
    for count, length in ((0, 33), (1, 64), (5, 33)):
        yield Shape(f"{count} prompt logprobs", [completion(prompts.new(length), prompt_logprobs=count)])
    yield Shape("a chat", [chat()])
    yield Shape("a chat with a JSON schema", [chat(**_JSON)])
    yield Shape("a completion with a JSON schema", [completion(prompts.new(9), ignore_eos=False, **_JSON)])

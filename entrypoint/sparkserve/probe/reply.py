"""One answer from a chat endpoint, streamed or whole, with the times at which it arrived."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

_Count = Annotated[int, Field(ge=0, le=2**32)]


class _Function(BaseModel):
    name: str | None = None
    arguments: Any = None


class _Call(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: _Count | None = None


class _Usage(BaseModel):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class Chunk:
    at: float
    characters: int
    tokens_so_far: int | None
    """Known only where the server sends `usage` with every chunk."""


@dataclass
class Reply:
    sent_at: float = 0.0
    status: int | None = None
    error: str | None = None
    lost: bool = False
    """The server could not be reached or did not finish in time."""
    streamed: bool = False
    ended: bool = False
    """The stream's `[DONE]` arrived."""
    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    chunks: list[Chunk] = field(default_factory=list)
    """From the first content or reasoning text on, the chunks that brought tokens."""
    _calls: dict[int, ToolCall] = field(default_factory=dict)
    _unfinished_line: bytes = b""
    _data: list[bytes] = field(default_factory=list)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self._calls.values())

    def feed(self, data: bytes, at: float) -> None:
        """Take the next bytes of a stream of server-sent events."""
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif not line.strip() and self._data:
                payload = b"\n".join(self._data).strip()
                self._data.clear()
                if payload == b"[DONE]":
                    self.ended = True
                elif payload:
                    self.take(payload, at)

    def take(self, payload: bytes, at: float) -> None:
        """Take one JSON document: a chunk of a stream, or a whole answer."""
        try:
            event = _Event.model_validate_json(payload)
        except ValidationError:
            self.error = self.error or f"not a chat completion: {payload.decode(errors='replace')}"
            return
        if event.error:
            self.error = self.error or f"the server reported: {error_message(payload)}"
        counted_before = self.completion_tokens or 0
        counted = self._take_usage(event.usage) if event.usage else None
        if not event.choices:
            return
        choice = event.choices[0]
        self.finish_reason = choice.finish_reason or self.finish_reason
        message = choice.delta or choice.message
        characters = self._take_message(message) if message else 0
        # Special tokens have no text, but they take time all the same.
        silent_tokens = counted and self.chunks and self.chunks[-1].tokens_so_far and counted > counted_before
        if characters or silent_tokens:
            self.chunks.append(Chunk(at, characters, counted))

    def _take_usage(self, usage: _Usage) -> int | None:
        if usage.prompt_tokens is not None:
            self.prompt_tokens = usage.prompt_tokens
        if usage.completion_tokens is not None:
            self.completion_tokens = usage.completion_tokens
        if usage.prompt_tokens_details:
            self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        return usage.completion_tokens

    def _take_message(self, message: _Message) -> int:
        content = message.content or ""
        reasoning = message.reasoning or message.reasoning_content or ""
        self.content += content
        self.reasoning += reasoning
        for position, part in enumerate(message.tool_calls or ()):
            call = self._calls.setdefault(position if part.index is None else part.index, ToolCall())
            call.id = part.id or call.id
            if part.function:
                call.name = part.function.name or call.name
                arguments = part.function.arguments or ""
                call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)
        return len(content) + len(reasoning)

    def close(self, at: float) -> None:
        """Take the end of the body. An answer that stops without saying so is an error."""
        if self.streamed:
            self.feed(b"\n\n", at)
            if not (self.finish_reason or self.ended):
                self.error = f"the stream was cut short after {len(self.chunks)} chunks" + (
                    f" ({self.error})" if self.error else ""
                )
        elif not (self.error or self.finish_reason or self.chunks or self._calls):
            self.error = "the answer holds no choices"
        if self.finish_reason in ("error", "abort"):
            self.error = self.error or f"the server ended the request with `{self.finish_reason}`"


def error_message(body: bytes) -> str:
    """The sentence inside an error body, in whichever of the usual shapes it comes."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return found if isinstance(found, str) else body.decode(errors="replace")

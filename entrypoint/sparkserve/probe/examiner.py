"""What the smoke checks share: asking a question, and the ways a check can end."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from sparkserve.probe.client import Client, user
from sparkserve.probe.progress import Progress
from sparkserve.probe.reply import Reply
from sparkserve.probe.text import loop, reasoning_markup

RecallTokens = int | Literal["full"] | None

THINKING_TOKENS = 8192
_REFUSALS = (400, 422, 501)


class Failed(Exception):
    def __init__(self, seen: str, cause: str) -> None:
        super().__init__(seen, cause)
        self.seen, self.cause = seen, cause


class Skipped(Exception):
    pass


def answer(reply: Reply) -> str:
    """The content without leaked reasoning, so that a leak fails one check and not all of them."""
    return re.split(r"</(?:[\w-]+:)?think(?:ing)?>|\[/THINK\]|assistantfinal", reply.content)[-1].strip()


def _still_thinking(reply: Reply) -> bool:
    if reply.finish_reason != "length" or loop(reply.reasoning + reply.content):
        return False
    return bool(reply.reasoning or reasoning_markup(reply.content) or not reply.content)


@dataclass
class Examiner:
    client: Client
    progress: Progress
    recall_tokens: RecallTokens = None
    replies: list[Reply] = field(default_factory=list)
    thinks: bool = False
    lost: bool = False

    def claims(self, capability: str) -> bool:
        """Whether somebody said that the model can do this, so that a server that lacks it is at fault."""
        return capability in (self.client.target.capabilities or ())

    def quote(self, text: str) -> str:
        return f'"{self.client.quote(text)}"'

    async def ask(
        self,
        question: str | list[dict[str, Any]],
        *,
        tokens: int = 64,
        room: int | None = None,
        refused: Callable[[str], Exception] | None = None,
        **fields: Any,
    ) -> Reply:
        """Send one chat request.

        `tokens` is for the answer. A model that reasons first gets more, as far as `room` allows.
        """
        messages = user(question) if isinstance(question, str) else question
        if room is None:
            room = (self.client.context_tokens or 2 * THINKING_TOKENS) // 2
        budget = min(tokens + (THINKING_TOKENS if self.thinks else 0), room)
        body = {"messages": messages, "temperature": 0, "max_tokens": budget, **fields}
        reply = await self.client.chat(body, watch=self.progress.watch)
        if reply.error:
            if refused and reply.status in _REFUSALS:
                raise refused(reply.error)
            self.lost = reply.lost
            raise Failed(reply.error, _cause_of_error(reply))
        if budget == tokens < room and _still_thinking(reply):
            self.thinks = True
            return await self.ask(messages, tokens=tokens, room=room, refused=refused, **fields)
        self.replies.append(reply)
        return reply

    def missing(self, capability: str, cause: str) -> Callable[[str], Exception]:
        """What it means if the server refuses a request for that capability."""
        if self.claims(capability):
            return lambda seen: Failed(seen, cause)
        return lambda seen: Skipped(f"the server does not offer it: {seen}")


def _cause_of_error(reply: Reply) -> str:
    if reply.lost:
        return "The engine hangs or has died, or a worker is gone. If it is only slow, raise --timeout."
    if reply.status in (401, 403):
        return "API_KEY is missing or is not the server's key."
    if reply.status == 404:
        return "The URL or the model's name is wrong, or the model has no chat endpoint."
    if reply.status in _REFUSALS:
        return "The model has no chat template or a very short context, or --extra-body is wrong."
    if reply.streamed:
        return "The engine died during the answer, or a proxy closed the stream. Read the server's log."
    return "The engine failed on this request, or a proxy before it did. Read the server's log."

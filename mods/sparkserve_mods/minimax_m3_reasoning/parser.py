"""MiniMax-M3 sometimes ends its turn without `</mm:think>`. The stock parser then returns only reasoning.

This one differs from it for such turns alone. A tool call in the open block is handed to the tool parser.
Without one, the block's text is also the answer, since nothing marks where the thinking stopped. A turn that
the token limit cut short has neither: a call in it may have been only a thought.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.minimax_m3 import TOOL_CALL_START
from vllm.reasoning.minimax_m3_reasoning_parser import MiniMaxM3ReasoningParser

_END_OF_TURN = "[e~["
_JSON_START = re.compile(r"^[{\[]", re.MULTILINE)
_NEARLY_ALL = 0.95
"""Tokens are counted by encoding the text again, which may take fewer than the model spent on it."""


class RecoveringReasoningParser(MiniMaxM3ReasoningParser):
    def __init__(self, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._end_of_turn_ids = {tokenizer.eos_token_id, self.vocab.get(_END_OF_TURN)}
        self._turn_ended = False

    def extract_reasoning(
        self, model_output: str, request: ChatCompletionRequest | ResponsesRequest
    ) -> tuple[str | None, str | None]:
        reasoning, content = super().extract_reasoning(model_output, request)
        block = self._open_block(model_output)
        if block is None or self._cut_short(block, request):
            return reasoning, content
        thought, call = _split_at_tool_call(block)
        return thought or None, (content or "") + (call or _answer(block, request)) or None

    def extract_reasoning_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
    ) -> DeltaMessage | None:
        delta = super().extract_reasoning_streaming(
            previous_text, current_text, delta_text, previous_token_ids, current_token_ids, delta_token_ids
        )
        self._turn_ended = bool(delta_token_ids) and delta_token_ids[-1] in self._end_of_turn_ids
        if not self._turn_ended:
            return delta
        _, call = _split_at_tool_call(self._open_block(current_text) or "")
        if not call:
            return delta
        delta = delta or DeltaMessage()
        delta.content = (delta.content or "") + call
        # Reasoning ends here, so vLLM passes this content and its tokens on to the tool parser.
        self._reasoning_ended_streaming = True
        self._last_streaming_delta_token_ids = tuple(delta_token_ids)
        self._last_streaming_content_token_ids = self._encode_text(delta.content)
        return delta

    def get_streaming_fallback_content(
        self, text: str, request: ChatCompletionRequest | ResponsesRequest
    ) -> str | None:
        """Return the content for a stream that finishes while it is still reasoning."""
        block = self._open_block(text) or ""
        if self._cut_short(block, request):
            return None
        return _split_at_tool_call(block)[1] or _answer(block, request) or None

    def _visible_segments(self, text: str) -> tuple[str | None, str | None]:
        """Split the text so far into reasoning and content.

        Holds a tool call back while the block is open: if the block closes, it was only a thought.
        """
        reasoning, content = super()._visible_segments(text)
        if reasoning and content is None and self._open_block(text) is not None:
            thought, call = _split_at_tool_call(reasoning)
            reasoning = thought if call else self._strip_partial_marker_suffix(thought, TOOL_CALL_START)
        return reasoning or None, content

    def _open_block(self, text: str) -> str | None:
        """The text of a thinking block that has begun and not ended."""
        if not self._initial_in_reasoning and text.startswith(self.end_token):
            return None
        _, opened, block = text.partition(self.start_token)
        if not opened and not self._initial_in_reasoning:
            return None
        block = block if opened else text
        return None if self.end_token in block else block

    def _cut_short(self, block: str, request: ChatCompletionRequest | ResponsesRequest) -> bool:
        """Did the request's token limit end the turn? vLLM does not tell a parser why it ended."""
        if isinstance(request, ResponsesRequest):
            limit = request.max_output_tokens
        else:
            limit = request.max_completion_tokens or request.max_tokens
        if not limit or self._turn_ended:
            return False
        # The opening marker may have been one of the tokens.
        return len(self._encode_text(block)) + 1 >= limit * _NEARLY_ALL


def _answer(block: str, request: ChatCompletionRequest | ResponsesRequest) -> str:
    constraint = request.extract_structured_outputs()
    wants_json = constraint is not None and (constraint.json is not None or constraint.json_object)
    return (wants_json and _final_json(block)) or block.strip()


def _split_at_tool_call(block: str) -> tuple[str, str]:
    thought, marker, rest = block.partition(TOOL_CALL_START)
    return thought, marker + rest


def _final_json(text: str) -> str | None:
    """The JSON document that starts on a line of its own and ends `text`, inside a code fence or not."""
    text = text.strip().removesuffix("```").rstrip()
    starts = [match.start() for match in _JSON_START.finditer(text)]
    if not starts:
        return None
    try:
        json.loads(document := text[starts[-1] :])
    except (ValueError, RecursionError):
        return None
    return document

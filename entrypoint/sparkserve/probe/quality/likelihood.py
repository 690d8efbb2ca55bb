"""How likely the model finds a text, from the server's prompt logprobs."""

import hashlib

from pydantic import BaseModel, Field, ValidationError

from sparkserve.base.findings import refuse
from sparkserve.probe.client import Client
from sparkserve.probe.quality.material import Text
from sparkserve.probe.quality.scores import Passage

_NEEDS = "Likelihood needs vLLM's `prompt_logprobs`. For another server, choose --suite tools,recall."


class _Candidate(BaseModel):
    logprob: float = Field(allow_inf_nan=False)


class _Choice(BaseModel):
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, _Candidate] | None]


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


def _passage(text: Text, choice: _Choice) -> Passage:
    tokens, data = choice.prompt_token_ids[1:], text.text.encode()
    places = [place or {} for place in choice.prompt_logprobs[1:]]
    return Passage(
        name=text.name,
        kind=text.kind,
        sha256=hashlib.sha256(data).hexdigest(),
        size_bytes=len(data),
        tokens=tokens,
        logprobs=[place[token].logprob for token, place in zip(tokens, places, strict=True)],
        top_tokens=[min((-each.logprob, token) for token, each in place.items())[1] for place in places],
    )


async def score_text(client: Client, text: Text) -> Passage:
    """Score a text as it stands, without the chat template."""
    body = {"prompt": text.text, "max_tokens": 1, "temperature": 0}
    answer = await client.complete(body | {"prompt_logprobs": 1, "return_token_ids": True})
    try:
        choice = _Completion.model_validate_json(answer).choices[0]
    except ValidationError as problem:
        if any(each["loc"][-1:] == ("logprob",) for each in problem.errors()):
            fix = (
                "The weights or the kernels are at fault. Run `sparkserve smoke`, and read the server's log."
            )
            raise refuse("bad-logprobs", f"a logprob of {text.name} is not a number", fix) from None
        raise refuse("no-logprobs", "the server's answer holds no prompt logprobs", _NEEDS) from None
    if len(choice.prompt_token_ids) < 2:
        raise refuse("bad-prompts", f"{text.name} is one token, which nothing predicts", "Make it longer.")
    try:
        return _passage(text, choice)
    except (KeyError, ValueError):
        message = f"the server's logprobs of {text.name} do not match its tokens"
        raise refuse("bad-logprobs", message, _NEEDS) from None

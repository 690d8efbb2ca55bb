"""The requests of a self-test, and what the server answered."""

import base64
import io
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import requests
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from sparkserve.base.findings import refuse
from sparkserve_mods.selftest.tokenizer import IMAGE_TOKENS, common_tokens

RECORDED_REQUEST = "selftest-drafts"
DRAFTS_VARIABLE = "SPARKSERVE_SELFTEST_DRAFTS"
"""Names the folder in which the worker writes the drafts of that request."""

_INDEXER_CHOOSES = 2048
"""Past this many tokens, attention no longer sees every compressed entry."""
_LONGEST_PROMPT = 4400
"""The oracle's attention takes memory by the square of the length."""
_FLAT = 2.0
"""A random drafter is accepted often only at a temperature that flattens both distributions."""
_TAIL = 200
_SIX_LENGTHS = (1, 7, 60, 126, 200, 250)
_IMAGE_SIZES = ((392, 448), (546, 700))
"""Heights and widths that vLLM does not resize. The second has an odd row, and outgrows the window."""
_ACCEPTED, _HITS = "vllm:spec_decode_num_accepted_tokens_total", "vllm:prefix_cache_hits_total"
_PATIENCE = 900


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    """The prompt and its continuation."""
    logprobs: list[float]
    """Of the last tokens."""
    seconds: float


@dataclass(frozen=True)
class Workload:
    name: str
    answers: list[Answer]
    counted: tuple[str, int] | None = None
    """What the workload is there to cause, and how much of it the server counted."""
    images: Sequence[torch.Tensor] = ()
    """Those of its one prompt, each uint8 `[height, width, 3]`."""


class Client:
    def __init__(self, url: str, key: str, vocabulary: int) -> None:
        self._url, self._headers = url, {"Authorization": f"Bearer {key}"}
        self._tokens = [token for token in common_tokens(vocabulary) if token not in IMAGE_TOKENS]
        self._random = random.Random(0)
        model = self._request("/v1/models").json()["data"][0]
        self._model, self.context = model["id"], int(model["max_model_len"])

    def prompt(self, length: int) -> list[int]:
        return [self._random.choice(self._tokens) for _ in range(length)]

    def complete(self, prompt: list[int], tokens: int, **options: Any) -> Answer:
        body = {"model": self._model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 0}
        began = time.monotonic()
        reply = self._request(
            "/v1/completions", body | {"ignore_eos": True, "return_token_ids": True} | options
        )
        [choice] = reply.json()["choices"]
        logprobs = choice["logprobs"]["token_logprobs"]
        if "prompt_logprobs" in options:
            logprobs = _of_prompt(prompt, choice["prompt_logprobs"]) + logprobs
        return Answer(prompt + choice["token_ids"], logprobs, time.monotonic() - began)

    def describe(self, images: Sequence[torch.Tensor], tokens: int) -> Answer:
        """Ask about the images in one chat message, with some text after each."""
        text = {"type": "text", "text": "What is this?"}
        parts = [part for image in images for part in (_image_part(image), text)]
        body = {"model": self._model, "messages": [{"role": "user", "content": parts}], "max_tokens": tokens}
        body |= {"temperature": 1, "seed": 0, "ignore_eos": True, "reasoning_effort": "none"}
        body |= {"logprobs": True, "prompt_logprobs": 0, "return_token_ids": True}
        began = time.monotonic()
        reply = self._request("/v1/chat/completions", body).json()
        [choice], prompt = reply["choices"], reply["prompt_token_ids"]
        logprobs = _of_prompt(prompt, reply["prompt_logprobs"])
        logprobs += [entry["logprob"] for entry in choice["logprobs"]["content"]]
        return Answer(prompt + choice["token_ids"], logprobs, time.monotonic() - began)

    def together(self, lengths: Sequence[int], tokens: int, **options: Any) -> list[Answer]:
        with ThreadPoolExecutor(len(lengths)) as pool:
            prompts = [self.prompt(length) for length in lengths]
            return list(pool.map(lambda prompt: self.complete(prompt, tokens, **options), prompts))

    def counter(self, name: str) -> int:
        families = text_string_to_metric_families(self._request("/metrics").text)
        return round(sum(sample.value for each in families for sample in each.samples if sample.name == name))

    def _request(self, path: str, body: object = None) -> requests.Response:
        fix = "The engine's log above shows what happened. Please send it with `sparkserve report`."
        with requests.Session() as session:
            session.trust_env = False  # a proxy cannot reach this machine's loopback
            try:
                reply = session.request(
                    "POST" if body else "GET",
                    self._url + path,
                    json=body,
                    headers=self._headers,
                    timeout=_PATIENCE,
                )
            except requests.RequestException as problem:
                raise refuse("selftest-request", f"{path} got no answer: {problem}", fix) from None
        if not reply.ok:
            raise refuse("selftest-request", f"{path} gave HTTP {reply.status_code}: {reply.text[:500]}", fix)
        return reply


def _of_prompt(prompt: Sequence[int], entries: Sequence[Any]) -> list[float]:
    return [entry[str(token)]["logprob"] for token, entry in zip(prompt[1:], entries[1:], strict=True)]


def _image_part(image: torch.Tensor) -> dict[str, Any]:
    Image.fromarray(image.numpy()).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def run_workloads(client: Client, chunk: int, prefix_caching: bool, drafts: bool) -> list[Workload]:
    """`chunk` is the most tokens of one prefill step."""
    done = [prefill(client), Workload("greedy decode", [client.complete(client.prompt(100), 150)])]
    done += _drafting(client) if drafts else [_sampling(client)]
    if prefix_caching:
        done.append(_shared_prefix(client))
    return [*done, long_prompt(client, chunk, 60)]


def prefill(client: Client) -> Workload:
    """Past the window and two long compressions; shorter than one short compression; about to cross 128."""
    return Workload("prefill", client.together((300, 3, 125), 6, prompt_logprobs=0))


def long_prompt(client: Client, chunk: int, new_tokens: int) -> Workload:
    length = min(max(chunk, _INDEXER_CHOOSES) + _TAIL, _LONGEST_PROMPT, client.context - new_tokens)
    whole = client.complete(client.prompt(length), new_tokens, prompt_logprobs=0)
    # Only its end has been through both the indexer's choice and a second chunk.
    answer = replace(whole, logprobs=whole.logprobs[-_TAIL - new_tokens :])
    chunks = -(-length // chunk)
    return Workload(f"{length:,} tokens" + (f" in {chunks} chunks" if chunks > 1 else ""), [answer])


def two_images(client: Client) -> Workload:
    noise = torch.Generator().manual_seed(0)
    images = [torch.randint(256, (*size, 3), generator=noise, dtype=torch.uint8) for size in _IMAGE_SIZES]
    return Workload("two images", [client.describe(images, 30)], images=images)


def _sampling(client: Client) -> Workload:
    return Workload("six at once", client.together(_SIX_LENGTHS, 60, temperature=1, top_p=0.9, seed=0))


def _drafting(client: Client) -> list[Workload]:
    before = client.counter(_ACCEPTED)
    answers = client.together(_SIX_LENGTHS, 60, temperature=_FLAT, seed=0)
    six = Workload("six at once", answers, ("accepted drafts", client.counter(_ACCEPTED) - before))
    recorded = client.complete(client.prompt(200), 40, temperature=_FLAT, seed=0, request_id=RECORDED_REQUEST)
    return [six, Workload(RECORDED_REQUEST, [recorded])]


def _shared_prefix(client: Client) -> Workload:
    before, shared = client.counter(_HITS), client.prompt(600)
    answers = [client.complete(shared + client.prompt(9), 50) for _ in range(3)]
    return Workload("shared prefix", answers, ("cached tokens", client.counter(_HITS) - before))

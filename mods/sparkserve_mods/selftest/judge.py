"""Compares what the server answered with the oracle, under a tolerance that FP8 rounding sets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean

import torch

from sparkserve.protocol.selftest import Check
from sparkserve_mods.selftest.checkpoint import Checkpoint
from sparkserve_mods.selftest.drafter import Draft, DrafterOracle
from sparkserve_mods.selftest.oracle import fp8_rounding, load_target, logprobs, planted_mistake
from sparkserve_mods.selftest.tokenizer import common_tokens
from sparkserve_mods.selftest.vision import seeing
from sparkserve_mods.selftest.workloads import RECORDED_REQUEST, Workload

TOLERANCE_FACTOR = 2.0
"""A server may be this many times as far from the oracle as FP8 rounding alone takes the oracle."""


@torch.no_grad()
def judge(checkpoint: Checkpoint, workloads: Sequence[Workload], drafts: Sequence[Draft]) -> Iterator[Check]:
    target = load_target(checkpoint)
    checks = [_judge_answers(checkpoint, target, each) for each in workloads if each.name != RECORDED_REQUEST]
    # A few tokens can happen to suffer little from rounding, so none gets less than the mean tolerance.
    least = fmean([check.tolerance for check in checks], [check.tokens for check in checks])
    yield from (check.model_copy(update={"tolerance": max(check.tolerance, least)}) for check in checks)
    for workload in workloads:
        if workload.name == RECORDED_REQUEST:
            yield _judge_drafts(checkpoint, target, workload.answers[0].tokens, drafts)


def _judge_answers(checkpoint: Checkpoint, target: torch.nn.Module, workload: Workload) -> Check:
    served = torch.cat([torch.tensor(answer.logprobs) for answer in workload.answers])
    compute = partial(_expected, target, workload)
    rounding, mistake = partial(fp8_rounding, target, checkpoint), partial(planted_mistake, target)
    with ExitStack() as hooks:
        if workload.images:
            shown = partial(seeing, target, checkpoint, workload.answers[0].tokens)
            hooks.enter_context(shown(workload.images))
            mistake = partial(shown, [image.flip(1) for image in workload.images])
        check = _compare(workload.name, served, compute, rounding, mistake)
    return check.model_copy(update={"counted": workload.counted})


def _expected(target: torch.nn.Module, workload: Workload) -> torch.Tensor:
    whole = logprobs(target, [answer.tokens for answer in workload.answers])
    pairs = zip(workload.answers, whole, strict=True)
    return torch.cat([values[-len(answer.logprobs) :] for answer, values in pairs])


def _judge_drafts(
    checkpoint: Checkpoint, target: torch.nn.Module, tokens: Sequence[int], drafts: Sequence[Draft]
) -> Check:
    oracle = DrafterOracle(checkpoint, target)
    # The engine drafts on for a step or two after the request's last token.
    inside = [
        draft for draft in drafts if checkpoint.config["sliding_window"] <= draft.position < len(tokens)
    ]
    logits = torch.stack([draft.logits for draft in inside]).float()
    # The drafter may score only its best candidates. Both sides are then judged on those.
    scored = min(int(logits.isfinite().sum(-1).min()), len(common_tokens(checkpoint.config["vocab_size"])))
    served, candidates = logits.topk(scored)

    def compute() -> torch.Tensor:
        return oracle.logprobs(tokens, inside).gather(-1, candidates).log_softmax(-1)

    def rounding() -> ExitStack:
        both = fp8_rounding(target, checkpoint)
        both.enter_context(fp8_rounding(oracle.model, checkpoint))
        return both

    mistake = partial(planted_mistake, oracle.model, 0)
    return _compare("the drafter's logits", served.log_softmax(-1), compute, rounding, mistake)


def _compare(
    name: str,
    served: torch.Tensor,
    compute: Callable[[], torch.Tensor],
    rounding: Callable[[], ExitStack],
    mistake: Callable[[], ExitStack],
) -> Check:
    def distance(one: torch.Tensor, other: torch.Tensor) -> float:
        return float((one - other).abs().mean())

    exact = compute()
    with rounding():
        tolerance = TOLERANCE_FACTOR * distance(compute(), exact)
    with mistake():
        planted = distance(served, compute())
    return Check(
        name=name,
        tokens=served.shape[:2].numel(),
        error=distance(served, exact),
        tolerance=tolerance,
        planted_error=planted,
    )

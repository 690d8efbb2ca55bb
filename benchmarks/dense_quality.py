"""What DENSE_BITS costs a real trained model, beside plain rounding to the same bytes.

    .venv-test/bin/python benchmarks/dense_quality.py [MODEL...]

As in DeepSeek V4, the projections of queries and of attention's output are rounded, and the head to 8 bits.
Every token meets the rounded weights, as with DENSE_SCOPE=all. It runs on the CPU, on the texts of `eval`
and on the starts of eight pages of Python's own help.
"""

import argparse
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparkserve.probe.quality.material import fixed_texts
from sparkserve_mods.lean.levers import FINE_BITS
from sparkserve_mods.lean.rounding import GROUPS, ROTATED_INPUTS, round_matrix

MODELS = ("ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
HELP_PAGES = ("assignment", "calls", "comparisons", "exceptions", "import", "naming", "objects", "types")
Rounding = Callable[[Tensor, int], Tensor]


def ours(weight: Tensor, bits: int) -> Tensor:
    """SmolLM2's inputs are no multiple of 128. They are filled up with its first columns meanwhile."""
    inputs = weight.shape[1]
    padded = torch.cat([weight, weight[:, : -inputs % ROTATED_INPUTS]], 1)
    return torch.cat([round_matrix(rows, bits).matrix() for rows in padded.split(1024)])[:, :inputs]


def plain(weight: Tensor, bits: int) -> Tensor:
    """Evenly between each group's least and greatest weight. The head is FP8, with a scale for each row."""
    if bits == FINE_BITS:
        scales = weight.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        return (weight / scales).to(torch.float8_e4m3fn).float() * scales
    groups = weight.unflatten(1, (-1, GROUPS[bits]))
    low, high = torch.aminmax(groups, dim=-1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return (((groups - low) / step).round() * step + low).flatten(1)


@torch.no_grad()
def rows(name: str) -> Iterator[str]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    words = [text.text for text in fixed_texts()] + [topics[page][:1800] for page in HELP_PAGES]
    texts = [tokenizer(text, return_tensors="pt").input_ids for text in words]
    following = torch.cat([tokens[0, 1:] for tokens in texts])[:, None]
    released = {
        layer: layer.weight.data
        for key, layer in model.named_modules()
        if key.endswith(("q_proj", "o_proj", "lm_head"))
    }

    def logprobs() -> Tensor:
        return torch.cat([model(tokens).logits[0, :-1].log_softmax(-1) for tokens in texts])

    exact = logprobs()
    loss = -exact.gather(1, following)
    yield f"| {name}: {len(loss):,} tokens, loss {loss.mean():.4f} | | | | |"
    for bits in (6, 4):
        for label, rounding in (("Ours", ours), ("Plain", plain)):
            for layer, weight in released.items():  # a new parameter, as the embedding may share the head's
                layer.weight = torch.nn.Parameter(
                    rounding(weight, FINE_BITS if layer is model.lm_head else bits)
                )
            found = logprobs()
            rise = (-found.gather(1, following) - loss) / loss.mean()
            same = (found.argmax(1) == exact.argmax(1)).float().mean()
            divergence = torch.nn.functional.kl_div(found, exact, reduction="batchmean", log_target=True)
            change = f"{rise.mean():+.2%} ± {rise.std() / len(rise) ** 0.5:.2%}"
            yield f"| {label} | {bits} | {change} | {divergence:.4f} | {same:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    names = parser.parse_args().models
    print("| Rounding | Bits | Loss | Divergence, nats | Same top token |\n|---|--:|--:|--:|--:|")
    for name in names:
        for row in rows(name):
            print(row, flush=True)


if __name__ == "__main__":
    main()

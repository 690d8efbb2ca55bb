"""Measure how far each cache moves a real model's predictions from those with a bf16 cache. Runs on a CPU.

    PYTHONPATH=. python benchmarks/kv_cache/quality.py [--model ORG/NAME] [--text FILE]...

The model runs in Transformers, in float32, with the reference's rounding. It must have plain full attention.
Without --text it reads three chapters of Python's language reference, from the standard library.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparkserve_mods.packed_kv.formats import KVARN, NVFP4, PAGE
from tests.support import rounded_attention

CACHES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "nvfp4": NVFP4, "KVarN": KVARN}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, action="append", help="may be repeated")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    chapters = [topics[name] for name in ("execmodel", "specialnames", "formatstrings")]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [path.read_text() for path in args.text] if args.text else chapters
    sequences = [tokenizer(text, truncation=True, max_length=args.tokens).input_ids for text in texts]
    if min(map(len, sequences)) < 2 * PAGE:
        parser.error(f"each text needs at least {2 * PAGE} tokens")
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation=rounded_attention.NAME
    ).to(args.device)

    measured: dict[str, list[torch.Tensor]] = {name: [] for name in CACHES}
    for tokens in sequences:
        following = torch.tensor(tokens[PAGE + 1 :], device=args.device)[:, None]
        for name, cache_type in CACHES.items():
            # KVarN rounds nothing in the first tile, which would flatter it.
            found = rounded_attention.log_probabilities(model, tokens[:-1], cache_type)[PAGE:]
            if name == "bf16":
                base = found
            divergence, same = (base.exp() * (base - found)).sum(-1), base.argmax(-1) == found.argmax(-1)
            measured[name].append(torch.stack([divergence, same, -found.gather(1, following)[:, 0]]))

    print(f"{args.model}, {sum(each.shape[1] for each in measured['bf16']):,} tokens\n")
    print(
        "| Cache | Mean KL from bf16, nats | 99th percentile | Same top token | Perplexity |",
        "|---|--:|--:|--:|--:|",
        sep="\n",
    )
    for name, each in measured.items():
        divergence, same, loss = torch.cat(each, 1)
        figures = f"{divergence.mean():.4f} | {divergence.quantile(0.99):.3f} | {same.mean():.1%}"
        print(f"| {name} | {figures} | {loss.mean().exp():.2f} |")


if __name__ == "__main__":
    main()

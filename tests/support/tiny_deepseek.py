"""Writes a tiny random DeepSeek V4.

python -m tests.support.tiny_deepseek KIND FOLDER
"""

import argparse
from pathlib import Path

from sparkserve_mods.selftest.checkpoint import PROJECTIONS as PROJECTIONS
from sparkserve_mods.selftest.checkpoint import random_checkpoint
from sparkserve_mods.selftest.checkpoint import save_tokenizer as save_tokenizer
from tests.support.deepseek_configs import KINDS, drafter_config, tiny_config


def generate(mod, seed=0):
    return random_checkpoint(tiny_config(mod), seed=seed)


def generate_drafter():
    """The hybrid's, as the part of DeepSeek's own checkpoint that is downloaded."""
    return random_checkpoint(drafter_config(tiny_config("hybrid-iq2")), seed=1)


def dequantized(checkpoint):
    """The target model in float32, under the names of DeepSeek's own checkpoints."""
    plain = {name: tensor for name, tensor in checkpoint.dense().items() if not name.startswith("mtp.")}
    for prefix, experts in checkpoint.experts.items():
        for expert in range(experts.count if prefix.startswith("layers.") else 0):
            for projection, matrix in zip(("w1", "w3", "w2"), experts.dequantize(expert), strict=True):
                plain[f"{prefix}ffn.experts.{expert}.{projection}.weight"] = matrix.contiguous()
    return plain


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mod", choices=KINDS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    print(generate(arguments.mod).save(arguments.folder))

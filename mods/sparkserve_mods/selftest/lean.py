"""Gives the oracle the weights that `sparkserve_mods.lean` rounds.

The layers are named here as the checkpoint names them, so that this list and the engine's check each other.
"""

import re
from dataclasses import replace

import torch

from sparkserve_mods.lean.levers import DRAFTER_BITS, FINE_BITS, Levers
from sparkserve_mods.lean.rounding import round_matrix
from sparkserve_mods.selftest.checkpoint import DRAFT_HEAD, Checkpoint
from sparkserve_mods.selftest.configs import has_drafter

_ROWS_AT_ONCE = 4096


def as_served(checkpoint: Checkpoint, levers: Levers) -> Checkpoint:
    sources, bits = {name: name for name in checkpoint.dense_names()}, {}
    if has_drafter(checkpoint.config):
        sources[DRAFT_HEAD] = "head.weight"
    for name in sources:
        if levers.lossy and re.fullmatch(r"layers\.\d+\.attn\.(wq_b|wo_a|wo_b)\.weight", name):
            bits[name] = levers.dense_bits
        elif levers.lossy and re.fullmatch(r"(head|layers\.\d+\.attn\.compressor\.w\w+)\.weight", name):
            bits[name] = FINE_BITS
        elif levers.lean_step and re.fullmatch(
            r"mtp\.(head|.*\.(w[123]|w[oq]_[ab]|wkv|main_proj))\.weight", name
        ):
            bits[name] = DRAFTER_BITS
    rounded = {name: _rounded(checkpoint.plain(sources[name]), width) for name, width in bits.items()}
    return replace(checkpoint, replaced=rounded)


def _rounded(matrix: torch.Tensor, bits: int) -> torch.Tensor:
    return torch.cat([round_matrix(rows, bits).matrix() for rows in matrix.split(_ROWS_AT_ONCE)])

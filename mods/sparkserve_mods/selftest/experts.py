"""A random checkpoint's routed experts, under the names and in the pieces that each publisher stores."""

from collections.abc import Iterator, Sequence

import torch

from sparkserve_mods.moe import synthetic
from sparkserve_mods.moe.exl3 import MixedExl3Experts
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.moe.tensors import tensors_of
from sparkserve_mods.selftest.configs import K3_SHARES, KEPT_EXPERTS, SLICING, Config
from sparkserve_mods.selftest.pruning import pruning_plan
from sparkserve_mods.selftest.shard import blank

DISTINCT_EXPERTS = 37
"""A layer repeats this many experts, which spares the oracle most of its decoding. It is a prime, so that
no stride or block size can mistake an expert for its twin."""
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

_RELEASED_NAMES = ("w1", "w3", "w2")

Tensors = Iterator[tuple[str, torch.Tensor]]


def random_experts(config: Config, drafter: bool, random: torch.Generator) -> Experts:
    """One layer's distinct experts."""
    settings, count = config["quantization_config"], min(config["n_routed_experts"], DISTINCT_EXPERTS)
    sizes = (config["hidden_size"], config["moe_intermediate_size"])
    if settings["quant_method"] == "fp8" or (drafter and SLICING in config):
        return synthetic.mxfp4_experts(count, *sizes, random)
    if settings["quant_method"] != "exl3":
        return synthetic.hybrid_experts(count, *sizes, random)
    if SLICING in config:
        return synthetic.mixed_exl3_experts([(3, 3, 3)] * count, *sizes, random)
    if share := settings.get(K3_SHARES, (0, 0))[drafter]:
        rates = synthetic.rate_table(count, {2: 1 - share, 3: share}, random)
        return synthetic.mixed_exl3_experts(rates, *sizes, random)
    return synthetic.exl3_experts(count, *sizes, random)


def stored_tensors(config: Config, prefix: str, experts: Experts) -> Tensors:
    """All of a layer's experts, on the CPU. `prefix` is that of its dense tensors."""
    fields = {name: tensor.cpu() for name, tensor in tensors_of(experts).items()}
    twins = [expert % experts.count for expert in range(config["n_routed_experts"])]
    renamed = f"{'model.' if prefix.startswith('layers.') else ''}{prefix}mlp.experts."
    if "w13_codes" in fields:
        kept = (
            pruning_plan(len(twins), config[KEPT_EXPERTS])[0] if KEPT_EXPERTS in config else range(len(twins))
        )
        return _mxfp4(f"{prefix}ffn.experts.", fields, twins, kept)
    if "w13_trellis" not in fields:
        return ((renamed + name, tensor[twins]) for name, tensor in fields.items())
    if isinstance(experts, MixedExl3Experts):
        mixed = MixedExl3Experts(**fields, rates=experts.rates, codebook=experts.codebook)
        distinct = [[mixed.matrix(n, each)[:3] for each in mixed.projections] for n in range(mixed.count)]
    else:
        leaves = [(fields[f"w13_{leaf}"], fields[f"w2_{leaf}"]) for leaf in ("trellis", "suh", "svh")]
        distinct = [
            list(zip(*((*w13[n], w2[n]) for w13, w2 in leaves), strict=True)) for n in range(experts.count)
        ]
    matrices = [distinct[twin] for twin in twins]
    if SLICING in config:
        return _slices(f"{prefix}ffn.experts.", matrices, config[SLICING]["tp"])
    return (
        entry
        for expert, own in enumerate(matrices)
        for name, matrix in zip(PROJECTIONS, own, strict=True)
        for entry in _exl3(f"{renamed}{expert}.{name}", *matrix)
    )


def _exl3(name: str, trellis: torch.Tensor, suh: torch.Tensor, svh: torch.Tensor) -> Tensors:
    marker = torch.tensor(-877912083, dtype=torch.int32, device="cpu")
    leaves = {"trellis": trellis, "suh": suh, "svh": svh, "mcg": marker}
    return ((f"{name}.{leaf}", tensor) for leaf, tensor in leaves.items())


def _slices(prefix: str, matrices: Sequence[Sequence[Sequence[torch.Tensor]]], ranks: int) -> Tensors:
    for expert, own in enumerate(matrices):
        for name, (trellis, suh, svh) in zip(_RELEASED_NAMES, own, strict=True):
            if name == "w2":
                parts = zip(trellis.chunk(ranks, 0), suh.chunk(ranks), [svh] * ranks, strict=True)
            else:
                parts = zip(trellis.chunk(ranks, 1), [suh] * ranks, svh.chunk(ranks), strict=True)
            for rank, part in enumerate(parts):
                yield from _exl3(f"{prefix}{expert}.{name}.rank{rank}", *part)


def _mxfp4(
    prefix: str, fields: dict[str, torch.Tensor], twins: Sequence[int], kept: Sequence[int]
) -> Tensors:
    """The experts that are not `kept` are blank, which spares the disk 6 GB."""
    for expert, twin in enumerate(twins):
        for leaf, field, dtype in (
            ("weight", "codes", torch.int8),
            ("scale", "scales", torch.float8_e8m0fnu),
        ):
            parts = (*fields[f"w13_{field}"][twin].chunk(2), fields[f"w2_{field}"][twin])
            for name, part in zip(_RELEASED_NAMES, parts, strict=True):
                yield f"{prefix}{expert}.{name}.{leaf}", (part if expert in kept else blank(part)).view(dtype)

"""A random DeepSeek V4 with the real checkpoints' tensor names, dtypes and sharding.

The names are spelt out here rather than taken from the loader's table, so that each checks the other.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from sparkserve_mods.moe import synthetic
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.selftest.configs import K3_SHARES, KEPT_EXPERTS, SLICING, Config, has_drafter
from sparkserve_mods.selftest.experts import DISTINCT_EXPERTS as DISTINCT_EXPERTS
from sparkserve_mods.selftest.experts import PROJECTIONS as PROJECTIONS
from sparkserve_mods.selftest.experts import random_experts, stored_tensors
from sparkserve_mods.selftest.pruning import pruning_plan
from sparkserve_mods.selftest.shard import write_shard
from sparkserve_mods.selftest.tokenizer import MARKERS as MARKERS
from sparkserve_mods.selftest.tokenizer import SPECIAL_TOKENS as SPECIAL_TOKENS
from sparkserve_mods.selftest.tokenizer import common_tokens
from sparkserve_mods.selftest.tokenizer import save_tokenizer as save_tokenizer

DRAFTER_LAYERS = 3
_FEWEST_SHARDS, _SHARD_BYTES = 3, 2 << 30
_STEADY, _RARE = 16.0, -4.0
"""Channel 0 of every embedding, and the head's weight on it for a token that is not common."""
DRAFT_HEAD = "mtp.head.weight"
"""In no file: the head as the drafter reads it, where that differs."""


@dataclass
class Checkpoint:
    config: Config
    tensors: dict[str, torch.Tensor]
    experts: dict[str, Experts]
    """Each layer's distinct experts, by the prefix of its dense tensors: `layers.0.` or `mtp.0.`."""
    replaced: dict[str, torch.Tensor] = field(default_factory=dict)
    """What the engine makes of some dense tensors as it loads them."""
    stale: dict[str, torch.Tensor] = field(default_factory=dict)
    """Other values of some tensors, which the first and last shards hold against the index's word."""
    elsewhere: tuple[str, ...] = ()
    """Tensors that the index gives to a shard which is not written."""
    kept: list[int] | None = None
    """The drafter's experts, if the `plan` keeps only some."""
    plan: dict[str, Any] | None = None

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        names = sorted(self.tensors)
        weight_map = dict.fromkeys(self.elsewhere, "not-downloaded.safetensors")
        shards = max(_FEWEST_SHARDS, self.size // _SHARD_BYTES)
        for shard in range(shards):
            file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
            share = names[shard * len(names) // shards : (shard + 1) * len(names) // shards]
            stale = self.stale if shard in (0, shards - 1) else {}
            write_shard(stale | {name: self.tensors[name] for name in share}, folder / file)
            weight_map |= dict.fromkeys(share, file)
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        if self.plan:
            (folder / f"REAP_K{self.config['n_routed_experts']}_PLAN.json").write_text(json.dumps(self.plan))
        save_tokenizer(folder, self.config["vocab_size"])
        return folder

    def dense_names(self) -> list[str]:
        return [name for name in self.tensors if ".experts." not in name and not name.endswith(".scale")]

    def plain(self, name: str) -> torch.Tensor:
        """One dense tensor, with its FP8 scales applied and floats in float32."""
        if name in self.replaced:
            return self.replaced[name]
        tensor = self.tensors[name]
        if tensor.dtype == torch.float8_e4m3fn:
            return tensor.float() * _spread(self.tensors[name.removesuffix("weight") + "scale"].float())
        return tensor.float() if tensor.is_floating_point() else tensor

    def dense(self, wanted: Callable[[str], object] = bool) -> dict[str, torch.Tensor]:
        """Every tensor but the routed experts, or those that are `wanted`, as `plain` gives it."""
        return {name: self.plain(name) for name in (*self.dense_names(), *self.replaced) if wanted(name)}

    def with_drafter(self, drafter: "Checkpoint") -> "Checkpoint":
        """This target and a drafter from another repository, as the one model that the engine serves."""
        tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith("mtp.")}
        experts, config = self.experts | drafter.experts, drafter.config | self.config
        return replace(self, config=config, tensors=tensors | drafter.tensors, experts=experts)


def random_checkpoint(
    config: Config, device: str = "cpu", seed: int = 0, *, to_save: bool = True
) -> Checkpoint:
    """The same tensors for the same arguments. Of DeepSeek's own format, only the drafter.

    Unless it is `to_save`, the routed experts are only in `experts`, which is all that the oracle needs.
    """
    with torch.device(device):
        return _Builder(config, torch.Generator(device).manual_seed(seed), to_save).build()


def _spread(scales: torch.Tensor) -> torch.Tensor:
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


class _Builder:
    def __init__(self, config: Config, random: torch.Generator, to_save: bool) -> None:
        self.config, self.random, self.hidden, self.to_save = config, random, config["hidden_size"], to_save
        self.method = config["quantization_config"]["quant_method"]
        self.hybrid = self.method not in ("exl3", "fp8")
        self.common = common_tokens(config["vocab_size"])
        self.tensors: dict[str, torch.Tensor] = {}
        self.experts: dict[str, Experts] = {}

    def build(self) -> Checkpoint:
        config, made = self.config, Checkpoint(self.config, self.tensors, self.experts)
        if self.method == "fp8":
            made.elsewhere = ("embed.weight", "head.weight")
        else:
            self.target()
        if has_drafter(config):
            self.drafter()
        else:
            self.block("mtp.0.", hashed=False)  # The hybrid's leftover, without its experts.
        if len(self.common) < config["vocab_size"]:
            self.favour_common_tokens()
        if KEPT_EXPERTS in config:
            made.kept, made.plan = pruning_plan(config["n_routed_experts"], config[KEPT_EXPERTS])
        if K3_SHARES in config["quantization_config"] and self.to_save:
            trellis = "model.layers.1.mlp.experts.0.down_proj.trellis"
            made.stale = {name: -self.tensors[name] for name in ("norm.weight", "mtp.0.main_norm.weight")}
            made.stale[trellis] = self.tensors[trellis][..., :16]
        return made

    def target(self) -> None:
        config, hidden, vocabulary = self.config, self.hidden, self.config["vocab_size"]
        self.normal("embed.weight", vocabulary, hidden, dtype=torch.bfloat16)
        self.matrix("head.weight", vocabulary, hidden, gain=2)
        self.output("")
        for layer in range(config["num_hidden_layers"]):
            prefix = f"layers.{layer}."
            self.block(prefix, hashed=layer < config["num_hash_layers"])
            self.compression(f"{prefix}attn.", config["compress_ratios"][layer])
            self.routed_experts(prefix)
        if "vision_n_layers" in config:
            self.vision()

    def favour_common_tokens(self) -> None:
        """One channel stays large through all the layers, and the head counts it against the other tokens."""
        for name, tensor in self.tensors.items():
            if name in ("embed.weight", "aligner.w2.bias") or name.startswith("image_"):
                tensor[..., 0] = _STEADY
            elif name in ("norm.weight", "mtp.2.norm.weight"):
                tensor[0] = 1
            elif name == "head.weight":
                tensor[:, 0] = _RARE
                tensor[self.common, 0] = 0

    def normal(
        self,
        name: str,
        *shape: int,
        mean: float = 0.0,
        deviation: float = 1.0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.tensors[name] = (mean + deviation * torch.randn(shape, generator=self.random)).to(dtype)

    def matrix(
        self, name: str, outputs: int, inputs: int, gain: float = 1.0, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        self.normal(name, outputs, inputs, deviation=gain / inputs**0.5, dtype=dtype)

    def norm(self, name: str, size: int) -> None:
        """Far enough from all ones that a norm which was not loaded shows in the output."""
        self.normal(f"{name}.weight", size, mean=0.8, deviation=0.4, dtype=torch.bfloat16)

    def fp8(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        weight = torch.randn(outputs, inputs, generator=self.random) * gain / inputs**0.5
        # Blocks get different scales, so that one applied to the wrong block is noticed.
        headroom = torch.randint(3, (outputs // 128, inputs // 128), generator=self.random)
        scales = ((weight.abs().max() / 448).log2().ceil() + headroom).exp2()
        self.tensors[f"{name}.weight"] = (weight / _spread(scales)).to(torch.float8_e4m3fn)
        self.tensors[f"{name}.scale"] = scales if self.hybrid else scales.to(torch.float8_e8m0fnu)

    def mixer(self, name: str, mixes: int, scales: int) -> None:
        self.matrix(f"{name}_fn", mixes, self.config["hc_mult"] * self.hidden, dtype=torch.float32)
        self.normal(f"{name}_base", mixes, deviation=0.5)
        self.normal(f"{name}_scale", scales, mean=0.5, deviation=0.1)

    def output(self, prefix: str) -> None:
        self.norm(f"{prefix}norm", self.hidden)
        self.mixer(f"{prefix}hc_head", self.config["hc_mult"], 1)

    def block(self, prefix: str, hashed: bool) -> None:
        config, hidden = self.config, self.hidden
        for part in ("attn", "ffn"):
            self.norm(f"{prefix}{part}_norm", hidden)
            self.mixer(f"{prefix}hc_{part}", (2 + config["hc_mult"]) * config["hc_mult"], 3)
        self.attention(f"{prefix}attn.")
        count, width = config["n_routed_experts"], config["moe_intermediate_size"]
        self.matrix(f"{prefix}ffn.gate.weight", count, hidden)
        if hashed:
            ids, _ = synthetic.routing(
                config["vocab_size"], count, config["num_experts_per_tok"], self.random
            )
            if SLICING in config:  # Pruning may have given a token the same expert twice.
                ids[::2, -1] = ids[::2, 0]
            self.tensors[f"{prefix}ffn.gate.tid2eid"] = ids.long()
        for bias in ("bias", "bias_vl") if "vision_n_layers" in config else () if hashed else ("bias",):
            self.normal(f"{prefix}ffn.gate.{bias}", count, deviation=0.5)
        self.fp8(f"{prefix}ffn.shared_experts.w1", width, hidden)
        self.fp8(f"{prefix}ffn.shared_experts.w3", width, hidden)
        self.fp8(f"{prefix}ffn.shared_experts.w2", hidden, width)

    def attention(self, prefix: str) -> None:
        config, hidden = self.config, self.hidden
        heads, size, rank = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
        groups, output_rank = config["o_groups"], config["o_lora_rank"]
        self.normal(f"{prefix}attn_sink", heads, mean=2)
        self.norm(f"{prefix}q_norm", rank)
        self.norm(f"{prefix}kv_norm", size)
        self.fp8(f"{prefix}wq_a", rank, hidden)
        self.fp8(f"{prefix}wq_b", heads * size, rank)
        self.fp8(f"{prefix}wkv", size, hidden)
        self.fp8(f"{prefix}wo_a", groups * output_rank, heads * size // groups)
        if self.hybrid:  # The hybrid's converter expanded it.
            values, scales = (self.tensors.pop(f"{prefix}wo_a.{leaf}") for leaf in ("weight", "scale"))
            self.tensors[f"{prefix}wo_a.weight"] = (values.float() * _spread(scales)).bfloat16()
        self.fp8(f"{prefix}wo_b", hidden, groups * output_rank, gain=2)

    def compression(self, prefix: str, ratio: int) -> None:
        config = self.config
        if ratio:
            self.compressor(f"{prefix}compressor.", ratio, config["head_dim"])
        if ratio == 4:
            heads, size = config["index_n_heads"], config["index_head_dim"]
            self.compressor(f"{prefix}indexer.compressor.", ratio, size)
            self.fp8(f"{prefix}indexer.wq_b", heads * size, config["q_lora_rank"])
            self.matrix(f"{prefix}indexer.weights_proj.weight", heads, self.hidden)

    def compressor(self, prefix: str, ratio: int, size: int) -> None:
        width = 2 * size if ratio == 4 else size
        self.matrix(f"{prefix}wkv.weight", width, self.hidden)
        self.matrix(f"{prefix}wgate.weight", width, self.hidden)
        self.normal(f"{prefix}ape", ratio, width)
        self.norm(f"{prefix}norm", size)

    def routed_experts(self, prefix: str) -> None:
        self.experts[prefix] = random_experts(self.config, prefix.startswith("mtp."), self.random)
        if self.to_save:
            self.tensors.update(stored_tensors(self.config, prefix, self.experts[prefix]))

    def drafter(self) -> None:
        config, hidden, rank = self.config, self.hidden, self.config["dspark_markov_rank"]
        for layer in range(DRAFTER_LAYERS):
            self.block(f"mtp.{layer}.", hashed=False)
            self.routed_experts(f"mtp.{layer}.")
        self.fp8("mtp.0.main_proj", hidden, hidden * len(config["dspark_target_layer_ids"]))
        self.norm("mtp.0.main_norm", hidden)
        self.output("mtp.2.")
        self.matrix("mtp.2.markov_head.markov_w1.weight", config["vocab_size"], rank)
        self.matrix("mtp.2.markov_head.markov_w2.weight", config["vocab_size"], rank)
        self.matrix("mtp.2.confidence_head.proj.weight", 1, hidden + rank)

    def vision(self) -> None:
        config, hidden = self.config, self.hidden
        width, inner = config["vision_dim"], config["vision_inter_dim"]
        self.biased("vision.patch_embed.proj", width, 3 * config["vision_patch_size"] ** 2, gain=4)
        for layer in range(config["vision_n_layers"]):
            prefix = f"vision.blocks.{layer}."
            self.norm(f"{prefix}norm1", width)
            self.biased(f"{prefix}attn.wqkv", 3 * width, width, gain=1.5)
            self.biased(f"{prefix}attn.wo", width, width, gain=0.5)
            self.norm(f"{prefix}norm2", width)
            self.matrix(f"{prefix}mlp.w1.weight", 2 * inner, width)
            self.matrix(f"{prefix}mlp.w2.weight", width, inner)
        self.norm("vision.norm", width)
        self.biased("aligner.w1", hidden, width * config["vision_downsample_ratio"] ** 2)
        self.biased("aligner.w2", hidden, hidden, gain=2)
        for marker in ("start", "end", "newline", "pad"):
            self.normal(f"image_{marker}", hidden, dtype=torch.bfloat16)

    def biased(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        self.matrix(f"{name}.weight", outputs, inputs, gain)
        self.normal(f"{name}.bias", outputs, deviation=0.1, dtype=torch.bfloat16)

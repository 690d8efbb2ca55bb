"""A random DeepSeek V4 with the real checkpoints' tensor names, dtypes and sharding.

The names are spelt out here rather than taken from the loader's table, so that each checks the other.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sparkserve_mods.moe import synthetic
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.selftest.configs import Config, has_drafter

DISTINCT_EXPERTS = 37
"""A layer repeats this many experts, which spares the oracle most of its decoding. It is a prime, so that
no stride or block size can mistake an expert for its twin."""
DRAFTER_LAYERS = 3
_FEWEST_SHARDS, _SHARD_BYTES = 3, 2 << 30
SPECIAL_TOKENS = ["<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"]
MARKERS = ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<think>", "</think>", "\uff5cDSML\uff5c"]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass
class Checkpoint:
    config: Config
    tensors: dict[str, torch.Tensor]
    experts: dict[str, Experts]
    """Each layer's distinct experts, by the prefix of its dense tensors: `layers.0.` or `mtp.0.`."""

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        names = sorted(self.tensors)
        weight_map: dict[str, str] = {}
        shards = max(_FEWEST_SHARDS, self.size // _SHARD_BYTES)
        for shard in range(shards):
            file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
            share = names[shard * len(names) // shards : (shard + 1) * len(names) // shards]
            save_file({name: _own_copy(self.tensors[name]) for name in share}, folder / file)
            weight_map |= dict.fromkeys(share, file)
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        save_tokenizer(folder, self.config["vocab_size"])
        return folder

    def dense(self) -> dict[str, torch.Tensor]:
        """Every tensor but the routed experts, with FP8 scales applied and floats in float32."""
        plain = {}
        for name, tensor in self.tensors.items():
            if ".experts." in name or name.endswith(".scale"):
                continue
            plain[name] = tensor.float() if tensor.is_floating_point() else tensor
            if tensor.dtype == torch.float8_e4m3fn:
                plain[name] *= _spread(self.tensors[name.removesuffix("weight") + "scale"].float())
        return plain


def random_checkpoint(config: Config, device: str = "cpu", seed: int = 0) -> Checkpoint:
    """The same tensors for the same arguments."""
    with torch.device(device):
        return _Builder(config, torch.Generator(device).manual_seed(seed)).build()


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _spread(scales: torch.Tensor) -> torch.Tensor:
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


class _Builder:
    def __init__(self, config: Config, random: torch.Generator) -> None:
        self.config, self.random, self.hidden = config, random, config["hidden_size"]
        self.exl3 = config["quantization_config"]["quant_method"] == "exl3"
        self.tensors: dict[str, torch.Tensor] = {}
        self.experts: dict[str, Experts] = {}

    def build(self) -> Checkpoint:
        config, hidden, vocabulary = self.config, self.hidden, self.config["vocab_size"]
        self.normal("embed.weight", vocabulary, hidden, dtype=torch.bfloat16)
        self.matrix("head.weight", vocabulary, hidden, gain=2)
        self.output("")
        for layer in range(config["num_hidden_layers"]):
            prefix = f"layers.{layer}."
            self.block(prefix, hashed=layer < config["num_hash_layers"])
            self.compression(f"{prefix}attn.", config["compress_ratios"][layer])
            self.routed_experts(prefix, f"model.{prefix}mlp.experts.")
        if has_drafter(config):
            self.drafter()
        else:
            self.block("mtp.0.", hashed=False)  # The hybrid's leftover, without its experts.
        return Checkpoint(config, self.tensors, self.experts)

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
        self.tensors[f"{name}.scale"] = scales.to(torch.float8_e8m0fnu) if self.exl3 else scales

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
            self.tensors[f"{prefix}ffn.gate.tid2eid"] = ids.long()
        else:
            self.normal(f"{prefix}ffn.gate.bias", count, deviation=0.5)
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
        if self.exl3:
            self.fp8(f"{prefix}wo_a", groups * output_rank, heads * size // groups)
        else:
            self.matrix(f"{prefix}wo_a.weight", groups * output_rank, heads * size // groups)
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

    def routed_experts(self, key: str, prefix: str) -> None:
        make = synthetic.exl3_experts if self.exl3 else synthetic.hybrid_experts
        count, width = self.config["n_routed_experts"], self.config["moe_intermediate_size"]
        experts = self.experts[key] = make(min(count, DISTINCT_EXPERTS), self.hidden, width, self.random)
        twins = [expert % experts.count for expert in range(count)]
        if not self.exl3:
            self.tensors |= {prefix + field: tensor[twins] for field, tensor in vars(experts).items()}
            return
        for expert, twin in enumerate(twins):
            for leaf in ("trellis", "suh", "svh"):
                parts = (*getattr(experts, f"w13_{leaf}")[twin], getattr(experts, f"w2_{leaf}")[twin])
                for projection, part in zip(PROJECTIONS, parts, strict=True):
                    self.tensors[f"{prefix}{expert}.{projection}.{leaf}"] = part
            for projection in PROJECTIONS:
                self.tensors[f"{prefix}{expert}.{projection}.mcg"] = torch.tensor(
                    -877912083, dtype=torch.int32
                )

    def drafter(self) -> None:
        config, hidden, rank = self.config, self.hidden, self.config["dspark_markov_rank"]
        for layer in range(DRAFTER_LAYERS):
            self.block(f"mtp.{layer}.", hashed=False)
            self.routed_experts(f"mtp.{layer}.", f"mtp.{layer}.mlp.experts.")
        self.fp8("mtp.0.main_proj", hidden, hidden * len(config["dspark_target_layer_ids"]))
        self.norm("mtp.0.main_norm", hidden)
        self.output("mtp.2.")
        self.matrix("mtp.2.markov_head.markov_w1.weight", config["vocab_size"], rank)
        self.matrix("mtp.2.markov_head.markov_w2.weight", config["vocab_size"], rank)
        self.matrix("mtp.2.confidence_head.proj.weight", 1, hidden + rank)


def save_tokenizer(folder: Path, size: int) -> None:
    """One token for each byte, DeepSeek's markers, and filler up to `size`."""
    words = [*SPECIAL_TOKENS, *MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"w{number}" for number in range(len(words), size)]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    start, end = SPECIAL_TOKENS
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": start, "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

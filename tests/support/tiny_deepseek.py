"""Writes a tiny random DeepSeek V4 with the real checkpoints' tensor names, dtypes and sharding.

    python -m tests.support.tiny_deepseek {exl3,hybrid-iq2} FOLDER

The names are spelt out here rather than taken from the mods' table, so that each checks the other.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sparkserve_mods.moe import synthetic
from tests.support.deepseek_configs import MODS, tiny_config

SHARDS = 3
SPECIAL_TOKENS = ["<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"]
MARKERS = ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<think>", "</think>", "\uff5cDSML\uff5c"]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass
class Checkpoint:
    config: dict
    tensors: dict
    experts: dict
    """Each layer's packed experts, by the prefix of its dense tensors: `layers.0.` or `mtp.0.`."""

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        names, weight_map = sorted(self.tensors), {}
        for shard in range(SHARDS):
            file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
            share = names[shard * len(names) // SHARDS : (shard + 1) * len(names) // SHARDS]
            save_file({name: self.tensors[name].contiguous().clone() for name in share}, folder / file)
            weight_map |= dict.fromkeys(share, file)
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        save_tokenizer(folder, self.config["vocab_size"])
        return folder

    def dequantized(self):
        """The target model in float32, under the names of DeepSeek's own checkpoints."""
        plain = {}
        for name, tensor in self.tensors.items():
            if name.startswith("mtp.") or ".experts." in name or name.endswith(".scale"):
                continue
            plain[name] = tensor.float() if tensor.is_floating_point() else tensor
            if tensor.dtype == torch.float8_e4m3fn:
                plain[name] *= _spread(self.tensors[name.removesuffix("weight") + "scale"].float())
        for prefix, experts in self.experts.items():
            for expert in range(experts.count if prefix.startswith("layers.") else 0):
                for projection, matrix in zip(("w1", "w3", "w2"), experts.dequantize(expert), strict=True):
                    plain[f"{prefix}ffn.experts.{expert}.{projection}.weight"] = matrix.contiguous()
        return plain


def generate(mod, seed=0):
    return _Builder(mod, seed).build()


def _spread(scales):
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


class _Builder:
    def __init__(self, mod, seed):
        self.exl3 = mod == "exl3"
        self.random = torch.Generator().manual_seed(seed)
        self.config = tiny_config(mod)
        self.hidden = self.config["hidden_size"]
        self.tensors, self.experts = {}, {}

    def build(self):
        config, hidden, vocabulary = self.config, self.hidden, self.config["vocab_size"]
        self.normal("embed.weight", vocabulary, hidden, dtype=torch.bfloat16)
        self.matrix("head.weight", vocabulary, hidden, gain=2)
        self.output("")
        for layer in range(config["num_hidden_layers"]):
            prefix = f"layers.{layer}."
            self.block(prefix, hashed=layer < config["num_hash_layers"])
            self.compression(f"{prefix}attn.", config["compress_ratios"][layer])
            self.routed_experts(prefix, f"model.{prefix}mlp.experts.")
        if self.exl3:
            self.drafter()
        else:
            self.block("mtp.0.", hashed=False)  # The hybrid's leftover, without its experts.
        return Checkpoint(config, self.tensors, self.experts)

    def normal(self, name, *shape, mean=0.0, deviation=1.0, dtype=torch.float32):
        self.tensors[name] = (mean + deviation * torch.randn(shape, generator=self.random)).to(dtype)

    def matrix(self, name, outputs, inputs, gain=1.0, dtype=torch.bfloat16):
        self.normal(name, outputs, inputs, deviation=gain / inputs**0.5, dtype=dtype)

    def norm(self, name, size):
        """Far enough from all ones that a norm which was not loaded shows in the output."""
        self.normal(f"{name}.weight", size, mean=0.8, deviation=0.4, dtype=torch.bfloat16)

    def fp8(self, name, outputs, inputs, gain=1.0):
        weight = torch.randn(outputs, inputs, generator=self.random) * gain / inputs**0.5
        # Blocks get different scales, so that one applied to the wrong block is noticed.
        headroom = torch.randint(3, (outputs // 128, inputs // 128), generator=self.random)
        scales = ((weight.abs().max() / 448).log2().ceil() + headroom).exp2()
        self.tensors[f"{name}.weight"] = (weight / _spread(scales)).to(torch.float8_e4m3fn)
        self.tensors[f"{name}.scale"] = scales.to(torch.float8_e8m0fnu) if self.exl3 else scales

    def mixer(self, name, mixes, scales):
        self.matrix(f"{name}_fn", mixes, self.config["hc_mult"] * self.hidden, dtype=torch.float32)
        self.normal(f"{name}_base", mixes, deviation=0.5)
        self.normal(f"{name}_scale", scales, mean=0.5, deviation=0.1)

    def output(self, prefix):
        self.norm(f"{prefix}norm", self.hidden)
        self.mixer(f"{prefix}hc_head", self.config["hc_mult"], 1)

    def block(self, prefix, hashed):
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

    def attention(self, prefix):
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

    def compression(self, prefix, ratio):
        config = self.config
        if ratio:
            self.compressor(f"{prefix}compressor.", ratio, config["head_dim"])
        if ratio == 4:
            heads, size = config["index_n_heads"], config["index_head_dim"]
            self.compressor(f"{prefix}indexer.compressor.", ratio, size)
            self.fp8(f"{prefix}indexer.wq_b", heads * size, config["q_lora_rank"])
            self.matrix(f"{prefix}indexer.weights_proj.weight", heads, self.hidden)

    def compressor(self, prefix, ratio, size):
        width = 2 * size if ratio == 4 else size
        self.matrix(f"{prefix}wkv.weight", width, self.hidden)
        self.matrix(f"{prefix}wgate.weight", width, self.hidden)
        self.normal(f"{prefix}ape", ratio, width)
        self.norm(f"{prefix}norm", size)

    def routed_experts(self, key, prefix):
        make = synthetic.exl3_experts if self.exl3 else synthetic.hybrid_experts
        count, width = self.config["n_routed_experts"], self.config["moe_intermediate_size"]
        experts = self.experts[key] = make(count, self.hidden, width, self.random)
        if not self.exl3:
            self.tensors |= {prefix + field: tensor for field, tensor in vars(experts).items()}
            return
        for expert in range(count):
            for leaf in ("trellis", "suh", "svh"):
                parts = (*getattr(experts, f"w13_{leaf}")[expert], getattr(experts, f"w2_{leaf}")[expert])
                for projection, part in zip(PROJECTIONS, parts, strict=True):
                    self.tensors[f"{prefix}{expert}.{projection}.{leaf}"] = part
            for projection in PROJECTIONS:
                self.tensors[f"{prefix}{expert}.{projection}.mcg"] = torch.tensor(
                    -877912083, dtype=torch.int32
                )

    def drafter(self):
        config, hidden, rank = self.config, self.hidden, self.config["dspark_markov_rank"]
        for layer in range(3):
            self.block(f"mtp.{layer}.", hashed=False)
            self.routed_experts(f"mtp.{layer}.", f"mtp.{layer}.mlp.experts.")
        self.fp8("mtp.0.main_proj", hidden, hidden * len(config["dspark_target_layer_ids"]))
        self.norm("mtp.0.main_norm", hidden)
        self.output("mtp.2.")
        self.matrix("mtp.2.markov_head.markov_w1.weight", config["vocab_size"], rank)
        self.matrix("mtp.2.markov_head.markov_w2.weight", config["vocab_size"], rank)
        self.matrix("mtp.2.confidence_head.proj.weight", 1, hidden + rank)


def save_tokenizer(folder, size):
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mod", choices=MODS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    print(generate(arguments.mod).save(arguments.folder))

"""Tiny models of many architectures in exllamav3's layout, each beside its dequantized twin.

Transformers writes the original checkpoint, so its names are the publishers'. The rules that then rename,
fuse and pad it are those of exllamav3 1.6.5. The packed weights are random: any bits are a valid matrix.
"""

import itertools
import json
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from sparkserve_mods.exl3.inventory import HALF_RATES
from sparkserve_mods.moe import supported
from sparkserve_mods.selftest.checkpoint import save_tokenizer
from tests.support import tiny_deepseek
from tests.support.deepseek_configs import tiny_config
from tests.support.exl3_layers import PARTS, random_matrix

VOCABULARY = 1000
GROUPS = tiny_config("exl3")["o_groups"]
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 448,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "pad_token_id": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_ROUTED = {"moe_intermediate_size": 256, "num_experts_per_tok": 2}
_DEEPSEEK = _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"q_lora_rank": 192, "kv_lora_rank": 512, "num_key_value_heads": 4, "topk_method": "noaux_tc"}
_QWEN = _ROUTED | {"num_experts": 4, "head_dim": 64}
_QWEN_LINEAR = _QWEN | {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 256,
}
SIZES = {
    # No size of this one is a multiple of 128.
    "glm4_moe": _DEEPSEEK
    | {"hidden_size": 320, "moe_intermediate_size": 192, "head_dim": 64, "attention_bias": True}
    | {"num_hidden_layers": 3, "num_attention_heads": 5, "num_key_value_heads": 1, "n_routed_experts": 8},
    "qwen3_moe": _QWEN | {"num_hidden_layers": 3, "num_experts": 8, "norm_topk_prob": True},
    "qwen3_next": _QWEN_LINEAR,
    "qwen3_5_moe": _QWEN_LINEAR,
    "mixtral": {"num_local_experts": 4, "intermediate_size": 256},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256, "head_dim": 64}
    | {"rotary_dim": 32, "use_routing_bias": True, "scoring_func": "sigmoid"},
    "deepseek_v3": _DEEPSEEK | _LATENT,
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "hidden_size": 320,
        "intermediate_size": 256,
    },
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["mamba", "attention", "moe"], "n_routed_experts": 4, "head_dim": 64}
    | {
        "moe_shared_expert_intermediate_size": 192,
        "mamba_num_heads": 8,
        "n_groups": 2,
        "num_hidden_layers": 3,
    },
    "kimi_linear": _ROUTED
    | {"num_experts": 4, "num_key_value_heads": 4, "num_experts_per_token": 2, "first_k_dense_replace": 0}
    | {"mla_use_nope": True, "mlp_layer_types": ["sparse"] * 2}
    | {
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "num_heads": 2,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        }
    },
    "glm_moe_dsa": _DEEPSEEK | _LATENT,
    "glm5_next": _DEEPSEEK
    | _LATENT
    | {
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "mlp_layer_types": ["dense", "sparse"],
    }
    | {
        "linear_num_heads": 2,
        "mhc": True,
        "mla_use_nope": True,
        "scoring_func": "sigmoid",
        "num_nextn_predict_layers": 0,
        "indexer_rope_interleave": True,
    },
    "qwen4_exp": _QWEN_LINEAR
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048}
    | {"indexer_compress_ratio": 4, "partial_rotary_factor": 0.25, "output_gate_type": "sigmoid"},
    "gemma4": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 192}
    | {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]},
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_size": 320, "head_dim": 64},
    "phi3": {"intermediate_size": 512},
}
_TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 208, "num_heads": 2, "out_hidden_size": 256}
_VISION = {
    "qwen3_5_moe": _TOWER,
    "qwen4_exp": _TOWER | {"deepstack_visual_indexes": []},
    "glm5_next": _TOWER | {"projection_intermediate_size": 256},
    "gemma4": {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 208, "head_dim": 64}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 64},
}

_QUANTIZED = re.compile(
    r"(.*\.([qkvo]|qkv|in|out|gate|up|down|q_[ab])_proj|.*\.(w[123]|kv_a_proj_with_mqa|in_proj_(qkvz?|z)|wq_[ab]|wkv|wgate|wo_b)"
    r"|.*\.(attn\.proj|linear_fc[12]|index_qk_proj|eh_proj|\w+_proj\.linear)|.*\.(slice\.\d|main_proj)|mtp\.fc|(lm_)?head)\.weight"
)


@dataclass(frozen=True)
class Tiny:
    packed: Path
    dequantized: Path

    def changed(self, folder, change, **config):
        """A copy, after `change` has edited the dictionary of the packed tensors."""
        shutil.copytree(self.packed, folder)
        tensors = load_file(self.packed / "model.safetensors")
        change(tensors)
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors"
        )
        _update_config(folder, **config)
        return replace(self, packed=folder)


def write_tiny(kind, folder, codebook="mul1", drafter=False, **sizes):
    tiny = Tiny(folder / "packed", folder / "dequantized")
    if kind == "deepseek_v4":
        _write_deepseek_v4(tiny.dequantized)
    else:
        _random_model(kind, _COMMON | SIZES[kind] | sizes).save_pretrained(tiny.dequantized)
        save_tokenizer(tiny.dequantized, VOCABULARY)
    original = load_file(tiny.dequantized / "model.safetensors")
    if drafter:
        original |= _drafter(original, tiny.dequantized)
    packed = _quantize(_as_exllamav3_names(original, kind), codebook)
    save_file(original, tiny.dequantized / "model.safetensors", {"format": "pt"})
    shutil.copytree(tiny.dequantized, tiny.packed)
    save_file(packed, tiny.packed / "model.safetensors")
    settings = {"quant_method": "exl3", "version": "1.6.5", "bits": 4.0, "head_bits": 6, "codebook": codebook}
    _update_config(tiny.packed, quantization_config=settings)
    return tiny


def _update_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def _random_model(kind, sizes):
    torch.manual_seed(0)
    if kind in _VISION:
        config = transformers.AutoConfig.for_model(kind, text_config=sizes, vision_config=_VISION[kind])
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **sizes)
        )
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.add_(torch.randn_like(tensor) * 0.2)
        elif tensor.is_floating_point():
            tensor.normal_(std=1 if "embed" in name else 0.1)
    return model.bfloat16()


def _write_deepseek_v4(folder):
    """Unquantized, under DeepSeek's own names, and with its drafter."""
    checkpoint = tiny_deepseek.generate("exl3")
    tensors = checkpoint.dense()
    for prefix, experts in checkpoint.experts.items():
        for expert in range(experts.count):
            names = (f"{prefix}ffn.experts.{expert}.{leaf}.weight" for leaf in ("w1", "w3", "w2"))
            tensors.update(zip(names, experts.dequantize(expert), strict=True))
    tensors |= {
        name: each.bfloat16().contiguous() for name, each in tensors.items() if name.endswith(".weight")
    }
    folder.mkdir(parents=True)
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, config["vocab_size"])
    save_file(tensors, folder / "model.safetensors")


def _drafter(original, folder):
    """An MTP layer shaped like the last, under the names of GLM's checkpoints or of Qwen's."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    depth, hidden = text["num_hidden_layers"], text["hidden_size"]
    if "qwen" in config["model_type"]:
        layer, own, product = "mtp.layers.0.", "mtp.", "fc"
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        text["mtp_num_hidden_layers"] = 1
    else:
        layer = own = f"model.layers.{depth}."
        product, norms = "eh_proj", ("enorm", "hnorm", "shared_head.norm")
        text["num_nextn_predict_layers"] = 1
    _update_config(folder, **config)
    last = f".layers.{depth - 1}."
    tensors = {
        layer + name.partition(last)[2]: each.clone() for name, each in original.items() if last in name
    }
    tensors[f"{own}{product}.weight"] = torch.zeros(hidden, 2 * hidden).bfloat16()
    return tensors | {f"{own}{norm}.weight": torch.rand(hidden).bfloat16() for norm in norms}


class _Joined:
    """Tensors that exllamav3 stores as one. Writing to it writes to them."""

    def __init__(self, parts):
        self.parts, self.shape = parts, torch.cat(parts).shape

    def copy_(self, values):
        for part, share in zip(self.parts, values.chunk(len(self.parts)), strict=True):
            part.copy_(share)


def _as_exllamav3_names(original, kind):
    """Views of the original tensors, as exllamav3 cuts, joins and names them."""
    named = {}
    for name, tensor in original.items():
        owner, _, leaf = name.rpartition(".")
        parent, _, module = owner.rpartition(".")
        if module == "experts" and "_proj" in leaf:
            part, stacked = ("bias", tensor) if leaf.endswith("_bias") else ("weight", tensor)
            stacked = stacked.mT if kind == "gpt_oss" and part == "weight" else stacked
            for number, each in enumerate(stacked):
                halves = (each[::2], each[1::2]) if kind == "gpt_oss" else each.chunk(2)
                roles = (
                    zip(("gate", "up"), halves, strict=True)
                    if "gate_up" in leaf
                    else [(leaf.split("_")[0], each)]
                )
                named |= {f"{owner}.{number}.{role}_proj.{part}": view for role, view in roles}
        elif module == "qkv" or (module == "qkv_proj" and kind == "phi3"):
            views = tensor.chunk(3) if module == "qkv" else tensor.split([256, 128, 128])
            named |= {
                f"{parent}.{letter}_proj.{leaf}": view for letter, view in zip("qkv", views, strict=True)
            }
            named |= {name: tensor} if module == "qkv" else {}
        elif module == "wo_a":
            named |= {
                f"{owner}.slice.{group}.weight": view for group, view in enumerate(tensor.chunk(GROUPS))
            }
        elif module == "gate_up_proj":
            named[f"{parent}.gate_proj.{leaf}"], named[f"{parent}.up_proj.{leaf}"] = tensor.chunk(2)
        elif f"{parent}.q_conv1d.weight" in original and re.fullmatch(r"[qkv]_(proj|conv1d)", module):
            parts = [original[f"{parent}.{letter}{module[1:]}.weight"] for letter in "qkv"]
            if module.endswith("proj"):
                named[f"{parent}.qkv_proj.weight"] = _Joined(parts)
            else:
                named[f"{parent}.conv1d.weight"] = torch.cat(parts)
        elif leaf == "e_score_correction_bias" and module != "gate":
            named[f"{owner}.gate.{leaf}"] = tensor
        else:
            named[name] = tensor
    return named


def _quantize(named, codebook):
    """Give each matrix the next rate, and write its values back into the original's tensors."""
    random, packed, kept = torch.Generator().manual_seed(0), {}, dict(named)
    rates = [rate for rate in supported.RATES if codebook == "mul1" or rate not in HALF_RATES]
    dense_rates, expert_rates = itertools.cycle(rates), itertools.cycle(rates)
    for name in filter(_QUANTIZED.fullmatch, sorted(named)):
        owner, target, routed = name.removesuffix(".weight"), kept.pop(name), ".experts." in name
        matrix = random_matrix(*target.shape, next(expert_rates if routed else dense_rates), codebook, random)
        if routed:
            # An expert's padding is not cut off between its products. Its weights were zeros.
            matrix.svh[target.shape[0] :] = 0
        target.copy_(matrix.weight())
        packed |= {f"{owner}.{part}": getattr(matrix, part) for part in PARTS}
        if marker := supported.MARKERS.get(codebook):
            packed[f"{owner}.{codebook}"] = torch.tensor(marker - 2**32, dtype=torch.int32)
        if (bias := kept.pop(f"{owner}.bias", None)) is not None:
            packed[f"{owner}.bias"] = torch.nn.functional.pad(bias, (0, len(matrix.svh) - len(bias))).half()
    return packed | {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in kept.items()
    }

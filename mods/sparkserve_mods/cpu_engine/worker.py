"""The worker process: puts the PyTorch operators where vLLM looks for its compiled ones."""

# Importing vLLM's CPU worker replaces torch's streams and events, which must precede the other imports.
from vllm.v1.worker.cpu_worker import CPUWorker

# isort: split
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from sparkserve_mods.cpu_engine import batch, layers, sampling

_OPERATORS = {
    "prepare_prefill_inputs_cpu": batch.prepare_prefill_inputs,
    "get_prompt_logprobs_token_ids_cpu": batch.next_prompt_tokens,
    "prepare_pos_seq_lens_cpu": batch.prepare_positions,
    "combine_sampled_and_draft_tokens_cpu": batch.insert_sampled_tokens,
    "post_update_cpu": batch.record_step,
    "gather_block_table_cpu": batch.gather_block_table,
    "compute_slot_mapping_cpu": batch.compute_slot_mapping,
    "gumbel_sample_cpu": sampling.sample,
    "apply_logit_bias_cpu": sampling.apply_logit_bias,
    "cpu_topk_topp_sampling": sampling.mask_top_k_top_p,
    "cpu_topk_sampling": lambda logits, k: sampling.mask_top_k_top_p(logits, k, None),
    "cpu_topp_sampling": lambda logits, p: sampling.mask_top_k_top_p(logits, None, p),
    "cpu_attn_get_scheduler_metadata": lambda **_: None,
    "cpu_attn_reshape_and_cache": layers.store_keys_and_values,
    "cpu_attention_with_kv_cache": layers.paged_attention,
}


class TorchCpuWorker(CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        _install_operators()
        if vllm_config.model_config.hf_config.model_type == "deepseek_v4":
            from sparkserve_mods.cpu_engine.deepseek_v4.install import install

            install()
        super().__init__(vllm_config, *args, **kwargs)


def _install_operators() -> None:
    for name, operator in _OPERATORS.items():
        setattr(_cpu_ops, name, operator)
    cpu_moe.cpu_fused_moe = layers.mixture_of_experts
    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight.data
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    # On a CPU with AMX, vLLM would repack linear weights for a kernel that this wheel lacks.
    layer_utils.check_cpu_sgl_kernel = lambda *_: False
    torch.ops._C.compute_slot_mapping_kernel_impl = batch.compute_encoder_slots
    # These activations look their kernel up when they are made, and on a CPU never call it.
    torch.ops._C.gelu_new = torch.ops._C.gelu_fast = torch.ops._C.gelu_quick = None
    # NUMA binding, which an unprivileged container may not do anyway.
    torch.ops._C.init_cpu_memory_env = lambda nodes: None

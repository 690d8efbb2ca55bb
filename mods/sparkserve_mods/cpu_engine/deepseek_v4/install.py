"""Puts the DeepSeek V4 operators where vLLM looks for them."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels.linear.fp8.cpu import CPUFp8BlockLinearKernel
from vllm.model_executor.layers import mhc
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.models.deepseek_v4 import sparse_mla
from vllm.models.deepseek_v4.cpu import cpu_mla
from vllm.v1.attention.ops import metadata as stock_metadata

from sparkserve_mods.cpu_engine.deepseek_v4 import attention, cache, layers, metadata

_OPERATORS = {
    "fused_qnorm_rope_kv_insert_cpu": attention.prepare_query_and_store,
    "flash_mla_with_kvcache_cpu": attention.attend,
    "save_partial_states_cpu": attention.save_compressor_states,
    "compress_norm_rope_store_cpu": partial(attention.compress, cache.ATTENTION),
    "compress_norm_rope_store_indexer_cpu": partial(attention.compress, cache.INDEX),
    "fused_indexer_q_rope_quant_cpu": attention.prepare_index_query,
    "inverse_gptj_rope_o_proj_cpu": lambda x, positions, cos_sin, _: attention.rotate(
        x, positions, cos_sin, -1
    ),
    "hc_head_fused_cpu": layers.collapse_streams,
    "fp8_scaled_mm_cpu": layers.block_fp8_linear,
    "bmm_cpu": layers.grouped_product,
    "convert_weight_packed": lambda weight: weight.data,
}


def install() -> None:
    for name, operator in _OPERATORS.items():
        setattr(torch.ops._C, name, operator)
    cpu_router._sqrtsoftplus_bias_topk = layers.route
    CPUFp8BlockLinearKernel.is_supported = classmethod(lambda *_: (True, None))
    for layer in (mhc.MHCPreOp, mhc.MHCPostOp, mhc.MHCFusedPostPreOp):
        layer.forward_cpu = layer.forward_native
    SparseAttnIndexer.forward_cpu = _run_indexer
    stock_metadata.compute_token_to_req_indices = metadata.request_of_each_token
    sparse_mla.get_compressed_slot_mapping = metadata.compressed_slots
    cpu_mla.DeepseekV4CPUSparseSWAMetadataBuilder.build = metadata.build_window_metadata
    cpu_mla.DeepseekV4CPUIndexerMetadataBuilder.build = metadata.build_index_metadata


def _run_indexer(indexer: Any, _hidden: Tensor, query: Tensor, _key: None, weights: Tensor) -> Tensor:
    chosen = indexer.topk_indices_buffer
    if not isinstance(steps := get_forward_context().attn_metadata, dict):
        return chosen
    step, pages, ratio = (
        steps[indexer.k_cache.prefix],
        indexer.k_cache.kv_cache,
        indexer.k_cache.compress_ratio,
    )
    page_rows = pages.shape[1]
    for request, (start, end) in enumerate(pairwise(step.starts.tolist())):
        length = int(step.seq_lens[request])
        rows = torch.arange(length // ratio)
        slots = step.block_table[request, rows // page_rows].long() * page_rows + rows % page_rows
        keys = cache.read(cache.INDEX, pages.flatten(1), page_rows, slots)
        visible_counts = (torch.arange(length - (end - start), length) + 1) // ratio
        attention.choose_rows(query[start:end], weights[start:end], keys, visible_counts, chosen[start:end])
    return chosen

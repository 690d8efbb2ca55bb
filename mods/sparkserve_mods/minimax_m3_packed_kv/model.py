"""vLLM's MiniMax-M3, with sparse layers that write and read packed pages."""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from vllm import _custom_ops as ops
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CacheConfig, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.models.minimax_m3.common.indexer import MiniMaxM3IndexerCache
from vllm.models.minimax_m3.nvidia import model as stock

from sparkserve_mods.packed_kv.backend import PackedAttention, PackedBackend
from sparkserve_mods.packed_kv.errors import PackedCacheError
from sparkserve_mods.packed_kv.formats import CACHE_TYPES, NVFP4, PAGE
from sparkserve_mods.packed_kv.kernels.indexer import MAX_LENGTH


class PackedMiniMaxM3(stock.MiniMaxM3SparseForCausalLM):
    """With any other cache type, it is the stock model."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        if (cache_type := vllm_config.cache_config.cache_dtype) not in CACHE_TYPES:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            return
        if problems := list(_problems(vllm_config)):
            raise PackedCacheError(f"{cache_type} cannot be served: {'; '.join(problems)}.")
        # The decoder layer names this class directly. No registry stands between them.
        with patch.object(stock, "MiniMaxM3SparseAttention", PackedSparseAttention):
            super().__init__(vllm_config=vllm_config, prefix=prefix)


def _problems(vllm_config: VllmConfig) -> Iterator[str]:
    config = vllm_config.model_config.hf_text_config
    if vllm_config.attention_config.indexer_kv_dtype != NVFP4:
        yield f"set indexer_kv_dtype to {NVFP4} in --attention-config"
    if vllm_config.model_config.max_model_len > MAX_LENGTH:
        yield f"set MAX_MODEL_LEN to at most {MAX_LENGTH}"
    if vllm_config.kernel_config.moe_backend == "deep_gemm_mega_moe":
        yield "remove --moe-backend"
    count, local = config.index_topk_blocks, config.index_local_blocks
    sizes = {config.head_dim, config.index_head_dim, config.index_block_size}
    if sizes != {PAGE} or count.bit_count() != 1 or not 1 <= local <= count:
        yield (
            f"the model needs heads and blocks of {PAGE}, a power of two for index_topk_blocks, "
            "and a local block among them. Use an fp8 cache"
        )


class _IndexKeys(torch.nn.Module):
    """What is left of the stock indexer: its cache."""

    def __init__(self, *, index_head_dim: int, prefix: str, cache_config: CacheConfig, **_: Any) -> None:
        super().__init__()
        self.index_cache = MiniMaxM3IndexerCache(
            index_head_dim, f"{prefix}.index_cache", cache_config, NVFP4, PackedBackend
        )


class PackedSparseAttention(stock.MiniMaxM3SparseAttention):
    def __init__(self, config: Any, **options: Any) -> None:
        def attention(*sizes: Any, topk_blocks: int, **given: Any) -> PackedAttention:
            kept = {"kv_cache_dtype": given["kv_cache_dtype"], "local_blocks": config.index_local_blocks}
            return PackedAttention(*sizes, chosen_blocks=topk_blocks, **kept)

        # The stock choices of kernels refuse nvfp4 on every GPU but a B200's family.
        with patch.multiple(
            stock,
            select_main_backend_and_impl_cls=lambda **_: (PackedBackend, attention),
            MiniMaxM3Indexer=_IndexKeys,
        ):
            super().__init__(config, **options)

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        projected, _ = self.qkv_proj(hidden_states)
        # Given no cache, this only normalizes and rotates, in place.
        ops.fused_minimax_m3_qknorm_rope_kv_insert(
            projected,
            self.q_norm.weight,
            self.k_norm.weight,
            self.rotary_emb.cos_sin_cache,
            positions,
            self.num_heads,
            self.num_kv_heads,
            self.rotary_emb.rotary_dim,
            self.q_norm.variance_epsilon,
            self.index_q_norm.weight,
            self.index_k_norm.weight,
            self.num_idx_heads,
        )
        attended = projected.new_empty((len(projected), self.q_size))
        self._attend(projected, attended)
        return self.o_proj(attended)[0]

    @eager_break_during_capture
    def _attend(self, projected: torch.Tensor, attended: torch.Tensor) -> None:
        steps = get_forward_context().attn_metadata
        if not isinstance(steps, dict):  # vLLM is measuring memory, and has no cache yet.
            attended.zero_()
            return
        widths = [self.num_heads, self.num_kv_heads, self.num_kv_heads, self.num_idx_heads, 1]
        queries, keys, values, *index = projected.unflatten(1, (-1, self.head_dim)).split(widths, 1)
        layer, index_cache = self.impl.layer, self.indexer.index_cache
        chosen = layer.choose(steps[index_cache.prefix], index_cache.kv_cache[:, None], *index)
        outputs = attended.unflatten(1, (-1, self.head_dim))
        layer.attend(steps[self.layer_name], self.kv_cache, queries, keys, values, outputs, chosen)

"""The attention back end PACKED_KV, which joins `layer.py` to vLLM."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, SparseCacheRole

from sparkserve_mods.packed_kv import BACKEND, formats, selftest
from sparkserve_mods.packed_kv.errors import PackedCacheError
from sparkserve_mods.packed_kv.formats import KVARN, NVFP4, PAGE
from sparkserve_mods.packed_kv.kernels.step import Step
from sparkserve_mods.packed_kv.layer import Layer, Shape

logger = init_logger(f"vllm.{__name__}")

_DRAFTERS = ("eagle", "eagle3", "ngram")
"""They keep the target's order of requests, and never rewrite a token that is final."""
_MOST_DRAFTS = (formats.TAIL - PAGE) // 2 - 1
"""A drafter runs ahead of the last final token by twice its drafts, and KVarN's tail must reach back."""
_MOST_SHARING_HEADS = 64


class PackedBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(formats.CACHE_TYPES)

    @staticmethod
    def get_name() -> str:
        return BACKEND

    @staticmethod
    def get_impl_cls() -> type["PackedAttention"]:
        return PackedAttention

    @staticmethod
    def get_builder_cls() -> type["StepBuilder"]:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        return [PAGE]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(formats.HEAD_SIZES)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Those in which one head's part of a page is one run of bytes."""
        return (KVCacheLayout.LBHNC, KVCacheLayout.BLHNC)

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.cache_role == SparseCacheRole.INDEXER:
            return spec
        cache_type = NVFP4 if spec.kv_quant_mode.is_nvfp4 else KVARN
        return replace(spec, state_content_bytes=formats.token_bytes(cache_type, spec.head_size))


@cache
def _seats(count: int, device: torch.device) -> torch.Tensor:
    """One buffer for all builders: a drafter's steps are not told the seats, and use the target's."""
    return torch.zeros(count, dtype=torch.int32, device=device)


class StepBuilder(AttentionMetadataBuilder[Step]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        has_tails = getattr(layer, "kv_cache_dtype", None) == KVARN
        self._needs_seats = has_tails and not layer.is_draft_layer
        self._takes_seats = has_tails
        self._seats = _seats(vllm_config.scheduler_config.max_num_seqs, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        if batch.req_idx is None and self._needs_seats:
            raise PackedCacheError(
                "this model's runner does not number its requests, as KVarN needs. Use nvfp4."
            )
        if batch.req_idx is not None and self._takes_seats:
            async_tensor_h2d(batch.req_idx.astype("int32"), out=self._seats[: len(batch.req_idx)])
        return Step(
            starts=batch.query_start_loc,
            lengths=batch.seq_lens,
            pages=batch.block_table_tensor,
            slots=batch.slot_mapping,
            seats=self._seats,
            tokens=batch.num_actual_tokens,
            max_new_tokens=int(batch.max_query_len),
            max_length=int(batch.max_seq_len),
        )

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """Nothing to do: a step holds only the buffers that vLLM itself updates."""


class PackedAttention(AttentionImpl[Step]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        *,
        chosen_blocks: int = 0,
        local_blocks: int = 0,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads or num_heads, kv_cache_dtype
        config = get_current_vllm_config()
        features = {
            "ALiBi": alibi_slopes is not None,
            "a soft cap on attention's logits": logits_soft_cap,
            "layers that share a cache": kv_sharing_target_layer_name,
            f"over {_MOST_SHARING_HEADS} heads on one key": num_heads
            > _MOST_SHARING_HEADS * self.num_kv_heads,
            "recurrent layers": config.model_config.is_hybrid,
        }
        problems = [
            f"the model has {name}. Use an fp8 cache" for name, present in features.items() if present
        ]
        if problems := [*problems, *_wrong_options(config, kv_cache_dtype)]:
            raise PackedCacheError(f"{kv_cache_dtype} cannot be served: {'; '.join(problems)}.")

        heads = (num_heads, self.num_kv_heads, head_size)
        shape = Shape(kv_cache_dtype, config.model_config.dtype, *heads, chosen_blocks, local_blocks)
        device = torch.empty(0).device  # vLLM builds a model with its GPU as the default.
        if device.type == "cuda":
            logger.info_once(
                "The lossy %s cache's kernels agree with the reference (%s, %d heads on %d; %.1e off)",
                kv_cache_dtype,
                "sparse" if chosen_blocks else "dense",
                *heads[:2],
                selftest.check(shape, device),
            )
        self.layer = Layer(shape, scale, config.scheduler_config.max_num_seqs, device)

    def forward(
        self,
        layer: object,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        query, key, value = (x if x[0].is_contiguous() else x.contiguous() for x in (query, key, value))
        self.layer.attend(attn_metadata, kv_cache, query, key, value, output)
        return output


def _wrong_options(config: VllmConfig, cache_type: str) -> Iterator[str]:
    cache_config, drafting = config.cache_config, config.speculative_config
    if cache_config.user_specified_block_size and cache_config.block_size != PAGE:
        yield f"set --block-size to {PAGE}"
    if cache_config.prefix_match_unit not in (None, PAGE):
        yield "remove --prefix-match-unit"
    if cache_type != KVARN:
        return
    if config.parallel_config.use_ubatching:
        yield "turn micro-batching off"
    if drafting and drafting.method not in _DRAFTERS:
        yield f"draft with one of {', '.join(_DRAFTERS)}, not {drafting.method}"
    if drafting and drafting.num_speculative_tokens > _MOST_DRAFTS:
        yield f"draft at most {_MOST_DRAFTS} tokens"

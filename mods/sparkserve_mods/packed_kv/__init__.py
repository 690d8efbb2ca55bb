"""KV caches of four bits and less, for ordinary attention: nvfp4 and KVarN."""

from enum import Enum

BACKEND = "PACKED_KV"


def register() -> Enum:
    """Add KVarN and the back end to vLLM's registries. Returns the back end's entry."""
    import torch
    from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.kv_cache_interface import KVQuantMode

    from sparkserve_mods.packed_kv.formats import KVARN

    class Kvarn:
        name = KVARN

        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> KVQuantMode:
            return KVQuantMode.CUSTOM

    if not is_known_kv_cache_dtype(KVARN):
        register_kv_cache_dtype(KVARN)(Kvarn)
    if BACKEND not in AttentionBackendEnum.__members__:
        entry = AttentionBackendEnum.register(BACKEND, f"{__name__}.backend.PackedBackend")
        # The entry is in the configuration, which vLLM's other processes unpickle before they load plugins.
        entry.__reduce_ex__ = lambda _: (register, ())
    return AttentionBackendEnum[BACKEND]

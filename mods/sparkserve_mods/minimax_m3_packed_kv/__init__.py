"""MiniMax-M3's sparse attention on the nvfp4 and KVarN caches."""


def register() -> None:
    from vllm import ModelRegistry

    # The class for images and text builds its language model through the registry too.
    ModelRegistry.register_model("MiniMaxM3SparseForCausalLM", f"{__name__}.model:PackedMiniMaxM3")

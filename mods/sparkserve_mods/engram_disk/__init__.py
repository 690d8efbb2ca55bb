"""DeepSeek-V4.1's Engram tables, read from the checkpoint's files instead of held in memory."""


def register() -> None:
    from vllm import ModelRegistry

    ModelRegistry.register_model("DeepseekV41ForCausalLM", f"{__name__}.model:DiskEngramDeepseekV41")

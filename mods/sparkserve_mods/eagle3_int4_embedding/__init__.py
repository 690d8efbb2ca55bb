"""EAGLE-3 drafters whose embedding is quantized like their other weights."""


def register() -> None:
    from vllm import ModelRegistry

    for architecture in ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"):
        ModelRegistry.register_model(architecture, f"{__name__}.drafter:QuantizedEmbeddingEagle3")

"""vLLM's Llama EAGLE-3 drafter, with the embedding built from the drafter's quantization config."""

from collections.abc import Iterable

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM
from vllm.model_executor.models.utils import maybe_prefix

_EMBEDDING = "embed_tokens."


class QuantizedEmbeddingEagle3(Eagle3LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        del self.model.embed_tokens  # Frees the unquantized table before its replacement is allocated.
        self.model.embed_tokens = VocabParallelEmbedding(
            self.config.vocab_size,
            self.config.hidden_size,
            quant_config=self.model.quant_config,
            prefix=maybe_prefix(prefix, "model.embed_tokens"),
        )

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Load the drafter's weights. It brings a whole embedding, or none and borrows the target's.

        With part of one it would run, and the only sign would be that few drafts are accepted.
        """
        tensors = dict(weights)
        stored = sorted(name.partition(_EMBEDDING)[2] for name in tensors if _EMBEDDING in name)
        expected = sorted(name for name, _ in self.model.embed_tokens.named_parameters())
        if stored and stored != expected:
            raise ValueError(
                f"eagle3-int4-embedding: the drafter stores embed_tokens as {stored}, but its "
                f"quantization_config calls for {expected}. Check its config.json, or download it again."
            )
        super().load_weights(tensors.items())

"""vLLM's DeepSeek V4 and its DSpark drafter, with strict loading. Other checkpoints load as ever."""

from collections.abc import Callable
from contextlib import ExitStack
from unittest.mock import patch

import torch
from vllm.config import VllmConfig
from vllm.models import deepseek_v4 as stock

from sparkserve_mods.deepseek_v4.contents import drafter_contents, target_contents
from sparkserve_mods.deepseek_v4.gates import pad_gates
from sparkserve_mods.deepseek_v4.layout import DRAFTER_PREFIX
from sparkserve_mods.deepseek_v4.loading import Weights, following_the_index, load_strictly
from sparkserve_mods.deepseek_v4.options import unsupported_options
from sparkserve_mods.deepseek_v4.quantization import LoadError, PackedExpertsConfig
from sparkserve_mods.lean.layers import slim_drafter, slim_target


class DeepseekV4ForCausalLM(stock.DeepseekV4ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        if packed := _packed_config(vllm_config):
            if problems := unsupported_options(packed.form, vllm_config):
                raise LoadError.listing(packed.form, problems)
            packed.contents = target_contents(packed.form, vllm_config)
            _check_drafter(packed, vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._packed = packed
        self.is_wrapped = False
        """Whether it is the inner part of a model with a vision tower, which then checks the tensors."""
        if packed:
            pad_gates(self)
            slim_target(self, vllm_config)

    def is_unused_checkpoint_weight(self, name: str) -> bool:
        """Whether this model leaves the tensor unread.

        Lets vLLM skip the shards that hold only the drafter.
        """
        return name.startswith(DRAFTER_PREFIX)

    def load_weights(self, weights: Weights) -> set[str]:
        if self.is_wrapped:
            return super().load_weights(weights)
        return self.load_into(self, weights, super().load_weights)

    def load_into(
        self, outermost: torch.nn.Module, weights: Weights, stock_loader: Callable[[Weights], set[str]]
    ) -> set[str]:
        """Load the whole checkpoint into this model, or into the one that wraps it."""
        if self._packed is None or (contents := self._packed.contents) is None:
            return stock_loader(weights)
        settled = following_the_index(weights, contents.settled)
        own = (entry for entry in settled if not self.is_unused_checkpoint_weight(entry[0]))
        return load_strictly(outermost, self._packed, contents.target_table(), own, stock_loader)


class DSparkDeepseekV4ForCausalLM(stock.DSparkDeepseekV4ForCausalLM):
    """The drafter, with its packed experts loaded strictly.

    The stock class skips expert names that it does not know, and then drafts with unset experts.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with ExitStack() as while_building:
            if packed := _packed_config(vllm_config):
                contents = packed.contents = drafter_contents(packed.form, vllm_config)
                # The layers take their number of experts from the target's configuration.
                count = len(contents.kept) if contents.kept else contents.sizes.experts
                target = vllm_config.model_config.hf_config
                while_building.enter_context(patch.object(target, "n_routed_experts", count))
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._packed = packed
        if packed:
            pad_gates(self)
            if contents.part:
                # vLLM would otherwise insist on, or download, every shard that the index names.
                self.draft_model_config.model = str(contents.part)
                self.allow_patterns_overrides = ["*.safetensors"]
            slim_drafter(self)

    def is_unused_checkpoint_weight(self, name: str) -> bool:
        """Whether this model leaves the tensor unread. Saves a second pass over the target's shards."""
        return not name.startswith(DRAFTER_PREFIX)

    def load_weights(self, weights: Weights) -> set[str]:
        if self._packed is None or (contents := self._packed.contents) is None:
            return super().load_weights(weights)
        settled = following_the_index(weights, contents.settled)
        own = (entry for entry in settled if not self.is_unused_checkpoint_weight(entry[0]))
        # After loading, vLLM points these two at the target's.
        borrowed = ("model.embed_tokens.weight", "lm_head.weight")
        return load_strictly(
            self, self._packed, contents.drafter_table(), own, super().load_weights, borrowed
        )


def _check_drafter(packed: PackedExpertsConfig, config: VllmConfig) -> None:
    """Refuse a drafter that cannot load now, and not after the target's minutes of loading."""
    speculation = config.speculative_config
    if speculation and speculation.draft_model_config and speculation.use_dspark():
        drafter = speculation.draft_model_config.hf_config
        if drafter.architectures == ["DSparkDraftModel"]:
            drafter_contents(packed.from_config(getattr(drafter, "quantization_config", {})).form, config)


def _packed_config(config: VllmConfig) -> PackedExpertsConfig | None:
    return config.quant_config if isinstance(config.quant_config, PackedExpertsConfig) else None

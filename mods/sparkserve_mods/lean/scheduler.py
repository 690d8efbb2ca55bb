"""Lets vLLM's scheduler verify only as much of each DSpark draft as pays."""

from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig

from sparkserve_mods.lean.draft_length import Acceptance, best_length


def adapts(config: VllmConfig) -> bool:
    """Whether this engine's drafts vary.

    vLLM's own ways to vary them come first, and data-parallel ranks would have to agree on a length.
    """
    speculation = config.speculative_config
    return (
        speculation is not None
        and speculation.use_dspark()
        and config.model_config.hf_config.model_type == "deepseek_v4"
        and not (speculation.uses_dynamic_speculative_decoding() or speculation.enable_adaptive_verification)
        and config.parallel_config.data_parallel_size == 1
    )


class AdaptiveDrafts:
    """Goes before a vLLM scheduler among a class's bases."""

    vllm_config: VllmConfig
    requests: dict[str, Any]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._adapts = adapts(self.vllm_config)
        self._acceptance: WeakKeyDictionary[Any, Acceptance] = WeakKeyDictionary()

    def _update_after_schedule(self, step: Any) -> None:
        """Choose the length of the drafts that this step makes for the next one."""
        if self._adapts and step.num_scheduled_tokens and step.num_spec_tokens_to_schedule:
            batch = [self._of(name) for name in step.num_scheduled_tokens]
            step.num_spec_tokens_to_schedule = best_length(batch, step.num_spec_tokens_to_schedule)
        super()._update_after_schedule(step)  # type: ignore[misc]

    def update_from_output(self, step: Any, output: Any) -> Any:
        if self._adapts and output.sampled_token_ids:
            for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
                if (
                    tokens
                    and name in self.requests
                    and (draft := step.scheduled_spec_decode_tokens.get(name))
                ):
                    self._of(name).observe(len(draft), len(tokens) - 1)
        return super().update_from_output(step, output)  # type: ignore[misc]

    def _of(self, name: str) -> Acceptance:
        return self._acceptance.setdefault(self.requests[name], Acceptance())

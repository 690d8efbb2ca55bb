"""vLLM's DeepSeek V4 and its DSpark drafter, with strict loading. Other checkpoints load as ever."""

from pathlib import Path

from vllm.config import VllmConfig
from vllm.config.kernel import MEGA_MOE_BACKENDS
from vllm.models import deepseek_v4 as stock

from sparkserve_mods.deepseek_v4.audit import holds_drafter, read_shards
from sparkserve_mods.deepseek_v4.dimensions import read_dimensions
from sparkserve_mods.deepseek_v4.layout import DRAFTER_PREFIX, Format, drafter_tensors, target_tensors
from sparkserve_mods.deepseek_v4.loading import Weights, load_strictly
from sparkserve_mods.deepseek_v4.quantization import LoadError, PackedExpertsConfig
from sparkserve_mods.moe.tensors import WIDTH_MULTIPLE


class DeepseekV4ForCausalLM(stock.DeepseekV4ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        packed = _packed_config(vllm_config)
        if packed and (
            problems := _unsupported_options(packed.form, vllm_config) or _unusable_files(vllm_config)
        ):
            raise LoadError.listing(packed.form, problems)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._packed = packed

    def is_unused_checkpoint_weight(self, name: str) -> bool:
        """Whether this model leaves the tensor unread.

        Lets vLLM skip the shards that hold only the drafter.
        """
        return name.startswith(DRAFTER_PREFIX)

    def load_weights(self, weights: Weights) -> set[str]:
        if self._packed is None:
            return super().load_weights(weights)
        table = target_tensors(self._packed.form, read_dimensions(self.config.to_dict()))
        own = (entry for entry in weights if not self.is_unused_checkpoint_weight(entry[0]))
        return load_strictly(self, self._packed, table, own, super().load_weights)


class DSparkDeepseekV4ForCausalLM(stock.DSparkDeepseekV4ForCausalLM):
    """The drafter, with its packed experts loaded strictly.

    The stock class skips expert names that it does not know, and then drafts with unset experts.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._packed = _packed_config(vllm_config)

    def is_unused_checkpoint_weight(self, name: str) -> bool:
        """Whether this model leaves the tensor unread. Saves a second pass over the target's shards."""
        return not name.startswith(DRAFTER_PREFIX)

    def load_weights(self, weights: Weights) -> set[str]:
        if self._packed is None:
            return super().load_weights(weights)
        sizes = read_dimensions(self.config.to_dict())
        if sizes.drafter is None:
            raise LoadError.listing(self._packed.form, ["config.json describes no DSpark drafter"])
        table = drafter_tensors(self._packed.form, sizes, sizes.drafter)
        own = (entry for entry in weights if not self.is_unused_checkpoint_weight(entry[0]))
        # After loading, vLLM points these two at the target's.
        borrowed = ("model.embed_tokens.weight", "lm_head.weight")
        return load_strictly(self, self._packed, table, own, super().load_weights, borrowed)


def _unsupported_options(form: Format, config: VllmConfig) -> list[str]:
    """Options that would bypass the packed experts, or fail only after the weights have been read."""
    parallel, model = config.parallel_config, config.model_config
    sizes = read_dimensions(model.hf_config.to_dict())
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    ranks *= parallel.prefill_context_parallel_size
    problems = [
        f"{option} is not supported; remove it"
        for option, chosen in (
            ("--enable-expert-parallel", parallel.enable_expert_parallel),
            # Two batches at once would share the kernels' scratch memory.
            ("--enable-dbo" if parallel.enable_dbo else "--ubatch-size", parallel.use_ubatching),
            ("--enable-lora", config.lora_config is not None),
            ("--cpu-offload-gb", config.offload_config.uva.cpu_offload_gb > 0),
            ("--offload-group-size", config.offload_config.prefetch.offload_group_size > 0),
            (
                f"--moe-backend {config.kernel_config.moe_backend}",
                config.kernel_config.moe_backend in MEGA_MOE_BACKENDS,
            ),
        )
        if chosen
    ]
    if sizes.expert_width % (ranks * WIDTH_MULTIPLE):
        problems.append(
            f"experts {sizes.expert_width} wide do not split over {ranks} ranks "
            f"in blocks of {WIDTH_MULTIPLE}; change --tensor-parallel-size"
        )
    if getattr(model.hf_config, "topk_method", None) != "noaux_tc":
        problems.append(
            "config.json lacks topk_method, so vLLM would route without the gates' biases; "
            """add --hf-overrides '{"topk_method": "noaux_tc"}'"""
        )
    if method := _own_drafter(config):
        if not (form.has_drafter and sizes.drafter):
            problems.append("it has no usable drafter; remove --speculative-config")
        elif method != "dspark":
            problems.append('its drafter is DSpark; use "method": "dspark" in --speculative-config')
    return problems


def _unusable_files(config: VllmConfig) -> list[str]:
    """Check the checkpoint's files before the load.

    safetensors would not name a damaged shard, and the drafter would be missed only after the target.
    """
    folder = Path(config.model_config.model)
    if not folder.is_dir():  # Offline, it always is.
        return []
    headers, damaged = read_shards(folder)
    if not damaged and _own_drafter(config) and not holds_drafter(headers):
        return [f"it has no {DRAFTER_PREFIX}* tensors, so no drafter; set DSPARK_TOKENS=0"]
    return damaged


def _own_drafter(config: VllmConfig) -> str | None:
    """The speculative method, if it drafts with weights from the target's checkpoint."""
    speculation = config.speculative_config
    own = speculation and speculation.model == config.model_config.model
    return speculation.method if own and speculation.method in ("dspark", "mtp") else None


def _packed_config(config: VllmConfig) -> PackedExpertsConfig | None:
    return config.quant_config if isinstance(config.quant_config, PackedExpertsConfig) else None

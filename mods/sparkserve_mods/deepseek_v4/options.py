"""The options of vLLM that would bypass the packed experts, or fail only after the weights have been read."""

from vllm.config import VllmConfig

from sparkserve_mods.deepseek_v4.dimensions import read_dimensions
from sparkserve_mods.deepseek_v4.layout import Format
from sparkserve_mods.moe.method import unsupported_options as options_against_packing
from sparkserve_mods.moe.tensors import WIDTH_MULTIPLE


def unsupported_options(form: Format, config: VllmConfig) -> list[str]:
    parallel, model = config.parallel_config, config.model_config
    sizes = read_dimensions(model.hf_config.to_dict())
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    ranks *= parallel.prefill_context_parallel_size
    problems = options_against_packing(config)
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
            problems.append(
                'it has no usable drafter; name one as "model" in --speculative-config, or remove that'
            )
        elif method != "dspark":
            problems.append('its drafter is DSpark; use "method": "dspark" in --speculative-config')
    return problems


def _own_drafter(config: VllmConfig) -> str | None:
    """The speculative method, if it drafts with weights from the target's checkpoint."""
    speculation = config.speculative_config
    own = speculation and speculation.model == config.model_config.model
    return speculation.method if own and speculation.method in ("dspark", "mtp") else None

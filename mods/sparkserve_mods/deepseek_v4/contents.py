"""What a model or its drafter is to be loaded from, worked out before any memory is taken."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from vllm.config import ModelConfig, VllmConfig

from sparkserve.weights.headers import CheckpointError
from sparkserve_mods.deepseek_v4 import layout, pruning
from sparkserve_mods.deepseek_v4.audit import audit_files
from sparkserve_mods.deepseek_v4.dimensions import Dimensions, read_dimensions
from sparkserve_mods.deepseek_v4.files import Files, read_files
from sparkserve_mods.deepseek_v4.layout import DRAFTER_PREFIX, Entries, Expected, Format
from sparkserve_mods.moe.method import LoadError


@dataclass(frozen=True)
class Contents:
    form: Format
    """Fitted to the checkpoint."""
    sizes: Dimensions
    settled: Mapping[str, Path]
    """The tensors that several shards hold, each with the shard to take it from."""
    kept: tuple[int, ...] | None = None
    """The drafter's experts, if only some are loaded."""
    part: Path | None = None
    """The drafter's folder, if that lacks the rest of its repository's shards."""

    def layer_experts(self, number: int) -> Entries:
        """vLLM numbers the drafter's layers after the target's."""
        return self._cut(layout.layer_experts(self.form, self.sizes, number))

    def target_table(self) -> dict[str, Expected]:
        return layout.target_tensors(self.form, self.sizes)

    def drafter_table(self) -> dict[str, Expected]:
        if self.sizes.drafter is None:
            raise LoadError.listing(self.form, ["config.json describes no DSpark drafter"])
        return dict(
            self._cut(iter(layout.drafter_tensors(self.form, self.sizes, self.sizes.drafter).items()))
        )

    def _cut(self, entries: Entries) -> Entries:
        return entries if self.kept is None else pruning.cut(entries, self.kept)


def target_contents(form: Format, config: VllmConfig) -> Contents:
    """Raises `LoadError` for a damaged shard, which safetensors would not name."""
    settings, files = config.model_config.hf_config.to_dict(), _files(form, config.model_config)
    return Contents(form.fitted(settings, files.tensors), read_dimensions(settings), files.settled)


def drafter_contents(form: Format, config: VllmConfig) -> Contents:
    """Raises `LoadError` for whatever the headers show, as the drafter loads only after the whole target."""
    model, target = config.speculative_config.draft_model_config, config.model_config.hf_config.to_dict()
    settings, files = model.hf_config.to_dict(), _files(form, model, DRAFTER_PREFIX)
    # vLLM builds the drafter's layers from the target's configuration, overrides included.
    sizes = replace(read_dimensions(settings), vision=read_dimensions(target).vision)
    folder = _folder(model)
    contents = Contents(
        form.fitted(settings, files.tensors),
        sizes,
        files.settled,
        _kept(form, target, folder, sizes),
        folder if files.is_part else None,
    )
    if files.tensors:
        if problems := audit_files(contents.form, contents.drafter_table(), files):
            raise LoadError.listing(form, problems)
    elif folder and any(folder.glob("*.safetensors")):
        problem = f"it has no {DRAFTER_PREFIX}* tensors, so no drafter; set DSPARK_TOKENS=0"
        raise LoadError.listing(form, [problem])
    return contents


def _kept(
    form: Format, target: Mapping[str, Any], folder: Path | None, sizes: Dimensions
) -> tuple[int, ...] | None:
    wanted = target.get(pruning.COUNT_KEY)
    if wanted is None or wanted == sizes.experts:
        return None
    if type(wanted) is not int or not sizes.top_k <= wanted < sizes.experts:
        problem = (
            f"{pruning.COUNT_KEY} is {wanted!r}; give a whole number from {sizes.top_k} to {sizes.experts}"
        )
        raise LoadError.listing(form, [problem])
    if folder is None:
        raise LoadError.listing(
            form, [f"{pruning.COUNT_KEY} needs the checkpoint on disk; download it first"]
        )
    try:
        return pruning.choose_experts(folder, sizes.experts, wanted)
    except CheckpointError as problem:
        raise LoadError.listing(form, [str(problem)]) from None


def _files(form: Format, model: ModelConfig, prefix: str = "") -> Files:
    folder = _folder(model)
    # Outside our entrypoint, vLLM may have yet to download the weights.
    if folder is None or not (Path(model.model).is_dir() or any(folder.glob("*.safetensors"))):
        return Files()
    files = read_files(folder, prefix)
    if files.damaged:
        raise LoadError.listing(form, files.damaged)
    return files


def _folder(model: ModelConfig) -> Path | None:
    """Offline, vLLM puts the target's folder in place of its repository, but not a separate drafter's."""
    if Path(model.model).is_dir():
        return Path(model.model)
    cached = try_to_load_from_cache(model.model, "config.json", revision=model.revision)
    return Path(cached).parent if isinstance(cached, str) else None

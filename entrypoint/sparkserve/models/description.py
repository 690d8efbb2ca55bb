"""A model's small files and its file list, from a folder, the caches or the Hub. No weights are fetched."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sparkserve.base.files import read_text, replacing
from sparkserve.base.findings import refuse
from sparkserve.base.paths import cache_root
from sparkserve.models.config import ModelConfig, count, section
from sparkserve.weights.access import permission_explained
from sparkserve.weights.cache import RepoCache
from sparkserve.weights.files import is_weight
from sparkserve.weights.headers import CheckpointError, read_json
from sparkserve.weights.manifest import FileEntry, Manifest
from sparkserve.weights.source import Weights, hub_cache, is_offline

MAX_FILE_BYTES = 32 * 2**20
_SMALL_FILES = (
    *("config.json", "hf_quant_config.json", "modules.json", "sentence_bert_config.json"),
    *("tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
)
_TRAINING_STATE = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")


@dataclass(frozen=True)
class Description:
    name: str
    """The repository, or the folder's path."""
    folder: Path
    """Holds the small files."""
    files: tuple[FileEntry, ...]
    """What a start would download."""
    commit: str | None = None

    def has(self, name: str) -> bool:
        return any(entry.path == name for entry in self.files)

    def json(self, name: str) -> Mapping[str, Any]:
        """One of the small files. An absent one is empty."""
        path = self.folder / name
        try:
            return read_json(path) if path.exists() else {}
        except CheckpointError as problem:
            fix = "Correct the file, or fetch it again with `sparkserve download RECIPE`."
            raise refuse("checkpoint-damaged", str(problem), fix) from None

    @cached_property
    def config(self) -> ModelConfig:
        return ModelConfig(self.json("config.json"))

    @property
    def download_bytes(self) -> int:
        return sum(entry.size for entry in self.files)

    @property
    def weight_files(self) -> list[FileEntry]:
        """The one copy of the weights that vLLM loads."""
        top = [entry for entry in self.files if "/" not in entry.path and is_weight(entry.path)]
        safe = [entry for entry in top if entry.path.endswith(".safetensors")]
        consolidated = [entry for entry in safe if entry.path.startswith("consolidated")]
        pickled = [entry for entry in top if not entry.path.endswith((".gguf", *_TRAINING_STATE))]
        return consolidated or safe or pickled

    @property
    def weights_bytes(self) -> int:
        return sum(entry.size for entry in self.weight_files)

    @property
    def brings_fp8_cache(self) -> bool:
        """Whether the checkpoint asks for a quantized KV cache, which vLLM then uses unasked."""
        stated = {**self.config.quantization, **section(self.json("hf_quant_config.json"), "quantization")}
        return bool(stated.get("kv_cache_scheme") or stated.get("kv_cache_quant_algo"))

    @cached_property
    def chat_template(self) -> str:
        """The text of all its chat templates."""
        if (path := self.folder / "chat_template.jinja").is_file():
            return read_text(path, limit=MAX_FILE_BYTES)
        for name in ("chat_template.json", "tokenizer_config.json"):
            if template := self.json(name).get("chat_template"):
                return str(template)
        return ""

    @property
    def task(self) -> str | None:
        """What vLLM serves it for unasked, as `Architecture.task` names it. None if vLLM lacks it."""
        implementation = self.config.implementation
        if implementation is None:
            return None
        return (
            "embed" if implementation.task == "generate" and self.has("modules.json") else implementation.task
        )

    def max_context(self, config: ModelConfig | None = None) -> int | None:
        """The longest context that vLLM accepts. Sentence Transformers' own limit replaces the model's."""
        config = config or self.config
        if own := count(self.json("sentence_bert_config.json"), "max_seq_length"):
            return own
        limit = config.max_context
        if limit and self.task != "generate" and config.data.get("position_embedding_type") == "absolute":
            return min(limit, count(self.json("tokenizer_config.json"), "model_max_length") or limit)
        return limit


def of_folder(folder: Path) -> Description:
    files = (FileEntry(path.name, path.stat().st_size, None) for path in folder.iterdir() if path.is_file())
    return Description(str(folder), folder, tuple(files))


def describe(weights: Weights, env: Mapping[str, str], *, online: bool) -> Description | None:
    """Describe a repository at the commit that a start would serve. The caches are asked first.

    Returns None if they lack it and the Hub may not be asked.
    """
    served, seen = RepoCache(hub_cache(env), weights.repo), _seen(weights.repo)
    online = online and not is_offline(env)
    with permission_explained(served, env):
        held = served.known_commit(weights.revision)
        # A branch that no download has been held to may have moved, so the Hub is asked where it may be.
        commit = held or (None if online else seen.known_commit(weights.revision))
        for cache in (served, seen) if commit else ():
            if (manifest := cache.manifest(str(commit))) and _has_small_files(cache, manifest):
                return _description(cache, manifest, weights)
    return _fetch(seen, weights, held, env) if online else None


def downloaded(weights: Weights, env: Mapping[str, str]) -> Description | None:
    """Describe the commit at which a branch was last looked at, if a download of it has begun."""
    served, commit = (
        RepoCache(hub_cache(env), weights.repo),
        _seen(weights.repo).known_commit(weights.revision),
    )
    with permission_explained(served, env):
        if commit is None or served.manifest(commit) is None:
            return None
    return describe(replace(weights, revision=commit), env, online=False)


def fetch_newest(weights: Weights, env: Mapping[str, str]) -> Description:
    """Describe the commit that a branch stands for now, whatever is downloaded."""
    return _fetch(_seen(weights.repo), weights, None, env)


def _seen(repo: str) -> RepoCache:
    """Our cache of models that were only looked at. In the Hub's cache they would pass for downloads."""
    return RepoCache(cache_root() / "models", repo)


def _has_small_files(cache: RepoCache, manifest: Manifest) -> bool:
    folder = cache.snapshot(manifest.commit)
    return all((folder / entry.path).is_file() for entry in manifest.files if entry.path in _SMALL_FILES)


def _description(cache: RepoCache, manifest: Manifest, weights: Weights) -> Description:
    files = manifest.without(weights.exclude).files
    return Description(weights.repo, cache.snapshot(manifest.commit), files, manifest.commit)


def _fetch(seen: RepoCache, weights: Weights, held: str | None, env: Mapping[str, str]) -> Description:
    from sparkserve.weights.hub import Hub  # slow to import

    hub = Hub(weights.repo, env)
    manifest = hub.listing(held or weights.revision)
    folder = seen.snapshot(manifest.commit)
    folder.mkdir(parents=True, exist_ok=True)
    for entry in manifest.files:
        if entry.path not in _SMALL_FILES or (folder / entry.path).is_file():
            continue
        if entry.size > MAX_FILE_BYTES:
            message = f"{entry.path} of {weights.repo} is larger than the limit of {MAX_FILE_BYTES:,} bytes"
            raise refuse("checkpoint-damaged", message, "Use another copy of the model.")
        with replacing(folder / entry.path) as partial:
            hub.download(manifest.commit, entry, partial, lambda _: None)
            if not entry.matches(partial, lambda _: None):
                raise refuse(
                    "download-corrupt",
                    f"{entry.path} of {weights.repo} arrived without the Hub's hash {entry.digest}",
                    "Look for a proxy or mirror (HF_ENDPOINT) that serves a stale copy, then try again.",
                )
    seen.save_manifest(manifest)
    seen.hold(weights.revision, manifest.commit, afresh=True)
    return _description(seen, manifest, weights)

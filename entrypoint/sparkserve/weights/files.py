"""What each file of a model repository is for, judged by its name."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

CONFIG_NAMES = ("config.json", "params.json")

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
_DOCUMENT_SUFFIXES = {".md", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".mp4", ".html"}
_DOCUMENT_NAMES = ("readme*", "licen[cs]e*", "notice*", "use_policy*", ".git*", "*sums", "*sums.txt")
_TOKENIZER_NAMES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json", "*.tiktoken")
_OTHER_RUNTIMES = (
    *("onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*", "runs/*"),
    *(
        "*.onnx",
        "*.h5",
        "*.msgpack",
        "*.tflite",
        "*.ot",
        "pytorch_model*.bin",
        "pytorch_model.bin.index.json",
    ),
)
_NUMBERED_SHARD = re.compile(r"(?P<stem>[^/]+-)\d{5}-of-(?P<count>\d{5})\.safetensors")


def is_weight(path: str) -> bool:
    return PurePosixPath(path).suffix in _WEIGHT_SUFFIXES


def is_document(path: str) -> bool:
    """Whether the file is for people only, so that serving does not depend on it."""
    name = PurePosixPath(path.lower())
    return name.suffix in _DOCUMENT_SUFFIXES or matches(name.name, _DOCUMENT_NAMES)


def is_always_read(path: str) -> bool:
    """Whether vLLM reads the file for any model that has it, beside the configuration and the weights."""
    return path in (
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
        "chat_template.jinja",
    )


def has_tokenizer(paths: Collection[str]) -> bool:
    return "tokenizer_config.json" in paths and any(matches(path, _TOKENIZER_NAMES) for path in paths)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether any pattern matches the path.

    As in huggingface_hub, `*` also matches slashes and `folder/` means all that is in it.
    """
    return any(fnmatchcase(path, f"{pattern}*" if pattern.endswith("/") else pattern) for pattern in patterns)


def redundant_patterns(paths: Iterable[str]) -> tuple[str, ...]:
    """Return patterns for the copies of the weights for other runtimes.

    vLLM ignores those where it finds safetensors files.
    """
    has_safetensors = any("/" not in path and path.endswith(".safetensors") for path in paths)
    return _OTHER_RUNTIMES if has_safetensors else ()


def absent_shards(paths: Collection[str]) -> list[str]:
    """The gaps in a series such as `model-00001-of-00004.safetensors`, which may also count from 0."""
    series = {(found["stem"], found["count"]) for path in paths if (found := _NUMBERED_SHARD.fullmatch(path))}
    absent = []
    for stem, count in sorted(series):
        names = [f"{stem}{number:05}-of-{count}.safetensors" for number in range(int(count) + 1)]
        absent += [name for name in (names[:-1] if names[0] in paths else names[1:]) if name not in paths]
    return absent


def name_some(names: Collection[str], limit: int = 5) -> str:
    shown = ", ".join(sorted(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"

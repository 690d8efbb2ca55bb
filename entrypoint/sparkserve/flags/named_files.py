"""The files and folders that flags name, which vLLM opens only once it is starting."""

import json
from collections.abc import Iterator

from sparkserve.flags.words import Argument

FILE_FLAGS = (
    *("--chat-template", "--tool-parser-plugin", "--reasoning-parser-plugin"),
    *("--ssl-certfile", "--ssl-keyfile", "--ssl-ca-certs"),
)
"""The launcher mounts these by itself."""
_REPO_OR_FOLDER = (
    *("--tokenizer", "--hf-config-path", "--generation-config", "--spec-model"),
    *("--mm-encoder-fp8-scale-path", "--allowed-local-media-path"),
)
_KEYS = {"--speculative-config": "model", "--lora-modules": "path"}
_PATH_STARTS = ("/", "./", "../", "~", "$")


def named_paths(argument: Argument) -> Iterator[str]:
    """Each path in the flag's values. What may be a Hub name, a module or a template's text is left out."""
    for value in filter(None, argument.values):
        if argument.name == "--chat-template":
            inline, built_in = set(value) & set("{}\n"), value.startswith("template_")
            if not (inline or built_in or value == "None"):
                yield value
        elif argument.name in FILE_FLAGS:
            if "/" in value or value.endswith((".py", ".pem", ".crt", ".key")):
                yield value
        elif (path := _folder(argument.name, value)).startswith(_PATH_STARTS):
            yield path


def _folder(flag: str, value: str) -> str:
    if flag in _REPO_OR_FOLDER:
        return value
    if flag not in _KEYS:
        return ""
    try:
        return str(json.loads(value)[_KEYS[flag]])
    except (ValueError, LookupError, TypeError, RecursionError):  # name=path, or a fault that is reported
        return value.partition("=")[2]

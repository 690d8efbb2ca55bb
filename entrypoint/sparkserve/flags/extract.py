"""Print the flag table of the vLLM or the SGLang that this Python has, taken from its real parser.

This file imports nothing of sparkserve's, so it also runs alone inside another image.
"""

import argparse
import contextlib
import dataclasses
import enum
import json
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

FORMAT = 1
OPENING = '{\n "format"'
AS_INSTALLED = "--as-installed"
"""The argument that keeps this environment's device and plugins."""
SGLANG = "--sglang"

_LARGEST_NESTED = 40
"""Keys. A larger object, such as a model's whole configuration, is vLLM's to fill in."""
_TYPES = {
    "str": "text",
    "parse_reasoning_parser": "text",
    "int": "int",
    "float": "float",
    "loads": "json",
    "parse_dataclass": "config",
    "union_dict_and_str": "json-or-text",
    "human_readable_int": "size",
    "human_readable_int_or_auto": "size-or-auto",
}


def _describe_type(convert: Any) -> dict[str, Any]:
    name = getattr(convert, "__name__", "str")
    if name in ("_optional_type", "_parse_type"):
        inner = _describe_type(convert.__closure__[0].cell_contents)
        return inner | {"nullable": True} if name == "_optional_type" else inner
    if name == "<lambda>":
        return {"type": "keyword" if convert("A-b") == "a_b" else "text"}
    if name == "parse_dataclass":
        config = convert.__defaults__[0]
        return {"type": "config"} | (
            {"keys": _field_names(config), "key_values": _key_values(config)} if _is_strict(config) else {}
        )
    return {"type": _TYPES.get(name, "unknown")}


def _is_strict(config: Any) -> bool:
    return bool(getattr(config, "__pydantic_config__", {}).get("extra") == "forbid")


def _is_positive(default: Any) -> bool:
    return any(getattr(limit, "gt", None) == 0 for limit in getattr(default, "metadata", ()))


def _field_names(config: Any) -> list[str]:
    return sorted(config.__dataclass_fields__) if dataclasses.is_dataclass(config) else []


def _members(annotation: Any) -> list[Any]:
    """The alternatives of a type, other than None."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _members(arguments[0])
    if origin in (typing.Union, getattr(types, "UnionType", typing.Union)):
        return [member for argument in arguments for member in _members(argument)]
    return [] if annotation is type(None) else [annotation]


def _key_values(config: Any) -> dict[str, Any]:
    """What each key takes, where its type says so and no validator rewrites the value first."""
    validators = getattr(getattr(config, "__pydantic_decorators__", None), "field_validators", {})
    rewritten = {
        key for each in validators.values() if each.info.mode == "before" for key in each.info.fields
    }
    found: dict[str, Any] = {}
    for key in _field_names(config):
        members = _members(config.__dataclass_fields__[key].type)
        only = members[0] if len(members) == 1 else None
        if isinstance(only, enum.EnumMeta):
            found[key] = sorted(only.__members__)
        elif _is_strict(only) and key.endswith("_config") and len(_field_names(only)) < _LARGEST_NESTED:
            found[key] = dict.fromkeys(_field_names(only), "any") | _key_values(only)
        elif key in rewritten:
            continue
        elif only is int and _is_positive(config.__dataclass_fields__[key].default):
            found[key] = "positive"
        elif only in (int, float, bool):
            found[key] = only.__name__
        elif typing.get_origin(only) is list:
            found[key] = "list"
        elif typing.get_origin(only) is typing.Literal and all(
            isinstance(n, str) for n in typing.get_args(only)
        ):
            found[key] = sorted(typing.get_args(only))
    return found


def _speculative_values() -> dict[str, Any]:
    from vllm.config import SpeculativeConfig, speculative

    registered: Iterable[str] = getattr(speculative, "registered_speculative_methods", tuple)()
    methods = {*typing.get_args(speculative.SpeculativeMethod), *registered}
    return _key_values(SpeculativeConfig) | {"method": sorted(methods)}


def _describe(action: argparse.Action, spellings: list[str]) -> dict[str, Any]:
    name = next((word for word in action.option_strings if word.startswith("--")), action.option_strings[0])
    negative = getattr(action, "negative_option_strings", None)
    if negative is None and isinstance(action, argparse.BooleanOptionalAction):
        negative = [spelling for spelling in spellings if spelling.startswith("--no-")]
    flag: dict[str, Any] = {"name": name, "arity": 1 if action.nargs is None else action.nargs}
    flag["aliases"] = sorted(set(spellings) - set(negative or ()) - {name})
    flag["negations"] = sorted(negative or ())
    if action.nargs != 0:
        try:
            flag |= _describe_type(action.type)
        except (AttributeError, IndexError, TypeError, ValueError):  # another release's converter
            flag["type"] = "unknown"
    if type(action).__name__ == "LoRAParserAction":
        flag["type"] = "lora"
    flag["choices"] = [str(choice) for choice in action.choices or () if choice is not None]
    flag["names"] = sorted(action.metavar) if isinstance(action.metavar, list) else []
    flag["repeats"] = isinstance(action, argparse._AppendAction)
    return {key: value for key, value in flag.items() if value or key == "arity"}


def _tool_parsers() -> Iterable[str]:
    from vllm.tool_parsers import ToolParserManager

    return list(ToolParserManager.list_registered())


def _reasoning_parsers() -> Iterable[str]:
    from vllm.reasoning import ReasoningParserManager

    return [*ReasoningParserManager.list_registered(), "none"]


def _quantizations() -> Iterable[str]:
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    return list(QUANTIZATION_METHODS)


def _load_formats() -> Iterable[str]:
    from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER

    return list(_LOAD_FORMAT_TO_MODEL_LOADER)


def _attention_backends() -> Iterable[str]:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return [*AttentionBackendEnum.__members__, "auto"]


def _tokenizer_modes() -> Iterable[str]:
    from vllm.tokenizers.registry import _VLLM_TOKENIZERS

    return [*_VLLM_TOKENIZERS, "auto", "slow"]


def _speculative_keys() -> Iterable[str]:
    from vllm.config import SpeculativeConfig

    return _field_names(SpeculativeConfig)


def _complaint(name: str, read: Callable[[], Any]) -> str:
    """What vLLM says of a word in this variable. It shows whether a number or one of some names is wanted."""
    with mock.patch.dict(os.environ, {name: "true"}):
        try:
            read()
        except Exception as problem:  # noqa: BLE001 - each variable has its own reader
            return str(problem)
    return ""


def _options_in(complaint: str) -> list[str]:
    listed = re.search(r"Valid options: (\[.*\])", complaint)
    return sorted(filter(None, re.findall(r"'([^']*)'", listed[1]))) if listed else []


# The parser takes any text for these flags; the engine looks it up in a registry much later.
_REGISTRIES: list[tuple[str, str, Callable[[], Iterable[str]]]] = [
    ("--tool-call-parser", "names", _tool_parsers),
    ("--reasoning-parser", "names", _reasoning_parsers),
    ("--quantization", "names", _quantizations),
    ("--load-format", "names", _load_formats),
    ("--attention-backend", "names", _attention_backends),
    ("--tokenizer-mode", "names", _tokenizer_modes),
    ("--speculative-config", "later_keys", _speculative_keys),
]


def serve_parser() -> tuple[Any, Any]:
    """The real `vllm` parser and its `serve` subparser."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    try:
        from vllm.utils.argparse_utils import FlexibleArgumentParser
    except ImportError:  # where older releases keep it
        from vllm.utils import FlexibleArgumentParser  # type: ignore[no-redef, unused-ignore]

    parser = FlexibleArgumentParser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


def _flags_of(parser: argparse.ArgumentParser) -> dict[str, dict[str, Any]]:
    spellings: dict[argparse.Action, list[str]] = {}
    for spelling, action in parser._option_string_actions.items():
        spellings.setdefault(action, []).append(spelling)
    return {flag["name"]: flag for flag in (_describe(*item) for item in spellings.items())}


def sglang_parser() -> argparse.ArgumentParser:
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


def extract_sglang() -> dict[str, Any]:
    from sglang import __version__

    flags = _flags_of(sglang_parser())
    for flag in flags.values():
        flag.get("choices", []).sort()  # some come from sets
        if flag.get("type") == "size":  # its converter has the name of vLLM's, and other suffixes
            flag["type"] = "si-size"
        elif flag["name"] == "--json-model-override-args":  # which it parses later
            flag["type"] = "json"
    return {
        "format": FORMAT,
        "engine": "sglang",
        "vllm": __version__,
        "variables": [],
        "removed_variables": {},
        "flags": [flags[name] for name in sorted(flags)],
    }


def extract() -> dict[str, Any]:
    from vllm import __version__, envs

    flags = _flags_of(serve_parser()[1])
    for name, field, registry in _REGISTRIES:
        try:
            flags[name][field] = sorted(set(registry()))
        except (ImportError, AttributeError, KeyError) as problem:
            print(f"{name} will take any value: this vLLM keeps no such list ({problem})", file=sys.stderr)
    try:
        flags["--speculative-config"]["key_values"] = _speculative_values()
    except (ImportError, AttributeError, KeyError) as problem:
        print(f"the values in --speculative-config will not be checked ({problem})", file=sys.stderr)
    said = {name: _complaint(name, read) for name, read in sorted(envs.environment_variables.items())}
    options = {name: _options_in(text) for name, text in said.items()}
    return {
        "format": FORMAT,
        "vllm": __version__,
        "variables": sorted(envs.environment_variables),
        "integer_variables": [name for name, text in said.items() if "invalid literal for int()" in text],
        "variable_choices": [[name, choices] for name, choices in options.items() if choices],
        "removed_variables": dict(getattr(envs, "removed_environment_variables", {})),
        "flags": [flags[name] for name in sorted(flags)],
    }


def dumps(table: dict[str, Any]) -> str:
    """One flag or variable a line, so that an upgrade reads well as a diff."""

    def lines(value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{key}": {lines(value)}' for key, value in table.items()) + "\n}\n"


if __name__ == "__main__":
    if AS_INSTALLED not in sys.argv:
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_PLUGINS="")  # needs no GPU, sees no plugin's names
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to standard output
        text = dumps(extract_sglang() if SGLANG in sys.argv else extract())
    print(text, end="")

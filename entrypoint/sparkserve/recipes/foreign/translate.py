"""A foreign file as the data of one of our recipes, for a given number of nodes and the user's values."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sparkserve.base.entries import clip
from sparkserve.base.findings import Finding, Refusal, error, nearest, warning
from sparkserve.base.yamlfile import Document, KeyPath
from sparkserve.flags.table import FlagTable, shipped_table
from sparkserve.flags.words import Argument
from sparkserve.recipes.foreign import flags as reading
from sparkserve.recipes.foreign.braces import as_word, fill_as_eugr, fill_as_sparkrun
from sparkserve.recipes.foreign.command import SGLANG_CALL, read_call
from sparkserve.recipes.foreign.env import Env
from sparkserve.recipes.foreign.keys import read_keys
from sparkserve.recipes.foreign.overrides import apply_overrides
from sparkserve.recipes.templates import literal

EXECUTOR = "--distributed-executor-backend"
SETTING_OF_VALUE = {
    "port": "PORT",
    "host": "BIND_ADDRESS",
    "tensor_parallel": "TENSOR_PARALLEL_SIZE",
    "gpu_memory_utilization": "GPU_MEMORY_UTILIZATION",
    "max_model_len": "MAX_MODEL_LEN",
    "max_num_seqs": "MAX_NUM_SEQS",
    "max_num_batched_tokens": "MAX_NUM_BATCHED_TOKENS",
    "served_model_name": "SERVED_MODEL_NAME",
}
ON_NATIVE_EXECUTOR = "Nothing: the nodes join through vLLM's own executor, which needs no Ray."

_SERVED = "--served-model-name"


@dataclass(frozen=True)
class UserChoices:
    """What the user asked for, as far as it changes the translation."""

    nodes: int | None = None
    """None for as many as the file asks for."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """The user's, over the file's `defaults`. A dotted name sets one key of a JSON default."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """From `.env` and `-e`, for a command that mentions `$NAME`."""


def translate(source: Document, table: FlagTable, situation: UserChoices) -> tuple[Document, list[Finding]]:
    """Turn an eugr or sparkrun file into the document of one of our recipes.

    The result's lines are those of `source`. Raises `Refusal` where no command can be made at all.
    """
    translator = _Translator(source, replace(table, exact=False), situation)
    try:
        data = translator.recipe()
    except Refusal as refusal:
        raise Refusal(*translator.findings, *refusal.findings) from None
    return Document(source.label, data, translator.lines), translator.findings


class _Translator:
    def __init__(self, source: Document, table: FlagTable, choices: UserChoices) -> None:
        self.source, self.choices = source, choices
        self.keys, self.findings = read_keys(source)
        calls_sglang = self.keys.runtime is None and SGLANG_CALL.search(self.keys.command or "")
        self.engine = "sglang" if calls_sglang or self.keys.runtime == "sglang" else "vllm"
        self.table = table if table.engine.name == self.engine else shipped_table(self.engine)
        if any(finding.code == "other-engine" for finding in self.findings):
            raise Refusal(*self.findings)
        self.lines: dict[KeyPath, int] = {}

        chosen = dict(choices.values)
        if choices.nodes == 1:
            chosen.setdefault("tensor_parallel", 1)
        before = self.keys.defaults | chosen
        nodes = choices.nodes or max(
            self.keys.fewest_nodes, _product(before.get(key) for key in reading.PARALLEL)
        )
        self.keys, findings = apply_overrides(self.keys, before, nodes, source)
        self.findings += findings
        self.values = _overlay(self.keys.defaults, chosen)
        self.env = Env(source, self.findings)
        self.env.read(self.keys, self.values, nodes)

    def recipe(self) -> dict[str, Any]:
        keys = self.keys
        flags = self._from_command(keys.command) if keys.command else self._from_defaults()
        self.findings += flags.findings
        self.env.settle_secrets(flags, self.table, has_key="API_KEY" in self.choices.variables)
        self._settle_nodes(flags)
        names = as_word(self.values.get("served_model_name") or "").split()
        if names and not keys.is_eugr and _SERVED not in flags.arguments:
            flags.add(Argument(self.table.spellings[_SERVED], tuple(names), ""), 0)

        data: dict[str, Any] = {"format": 1}
        if description := str(
            keys.description or keys.metadata.get("description") or keys.name or ""
        ).strip():
            data["description"] = " ".join(description.split())
        data["model"] = self._model(flags)
        if drafter := _drafter(flags, data["model"]["repo"]):
            data["drafter"] = drafter
        asked = _product(map(flags.value, reading.PARALLEL.values())) if self.choices.nodes is None else 1
        optional = {
            "engine": None if self.engine == "vllm" else self.engine,
            "image": self._image(),
            "nodes": nodes if (nodes := min(max(keys.fewest_nodes, asked), 64)) > 1 else None,
            "cluster_only": keys.fewest_nodes > 1,
            "max_nodes": keys.most_nodes,
            "script_mods": keys.mods,
            "args": {
                name.removeprefix("--"): _as_value(argument) for name, argument in flags.arguments.items()
            },
            "env": {name: literal(value) for name, value in self.env.values.items()},
        }
        self._map_lines(flags)
        return data | {key: value for key, value in optional.items() if value}

    def _where(self, line: int) -> str:
        number = self._line(line)
        return f"{self.source.label}, line {number}" if number else self.source.label

    def _line(self, line: int) -> int | None:
        return self.source.line_of("command", line)

    def _from_command(self, template: str) -> reading.Flags:
        where, values = self.source.where("command"), self.values
        supplied = {"model": self.keys.model, "resolved_model_path": self.keys.model}
        supplied = {
            name: value
            for name, value in (supplied | {"model_revision": self.keys.model_revision}).items()
            if value
        }
        text = fill_as_eugr(template, values, where) if self.keys.is_eugr else None
        if text is None:
            text, unknown = fill_as_sparkrun(template, supplied | values, where)
            for name in unknown:
                guess = nearest(name, supplied | values, 0.8)
                fix = (
                    f"Did you mean {{{guess}}}?"
                    if guess
                    else f"Add {name} to `defaults`, or pass -o {name}=VALUE."
                )
                line = template.partition(f"{{{name}}}")[0].count("\n") if f"{{{name}}}" in template else 0
                message = f"{{{clip(name, 80)}}} has no value ({self._where(line)})"
                self.findings.append(error("unknown-placeholder", message, fix))
        mentioned = template + as_word(self.keys.defaults) + as_word(self.keys.env)
        for name in self.choices.values.keys() - SETTING_OF_VALUE.keys():
            if not re.search(rf"[{{.]{re.escape(name.partition('.')[0])}[}}:]", mentioned):
                message = f"-o {clip(name, 80)} has no effect: the command never mentions it ({where})"
                self.findings.append(error("unused-option", message, "Pass vLLM's flag itself, after --."))
        call = read_call(text, {**self.env.values, **self.choices.variables}, self._where, self.engine)
        self.findings += call.findings
        for name, word in call.env.items():
            if word is None:
                self.env.values.pop(name, None)
            else:
                self.env.set(name, word.text, self._line(word.line))
        return reading.from_command(call.words, self.keys.model, self.table, self._where)

    def _from_defaults(self) -> reading.Flags:
        known = {"model": self.keys.model, **self.values}
        filled = {
            key: fill_as_sparkrun(value, known, self.source.where("defaults", key))[0]
            if isinstance(value, str)
            else value
            for key, value in self.values.items()
        }
        flags = reading.from_defaults(filled, self.table, lambda key: self.source.where("defaults", key))
        for key in filled:
            if line := self.source.lines.get(("defaults", key)):
                self.lines["args", reading.PARALLEL.get(key, key.replace("_", "-")).removeprefix("--")] = line
        return flags

    def _settle_nodes(self, flags: reading.Flags) -> None:
        executor = flags.arguments.pop(EXECUTOR, None)
        if executor and executor.values == ("ray",) and (self.choices.nodes or 1) > 1:
            self.findings.append(
                warning("no-ray", f"{executor} is left out ({executor.origin})", ON_NATIVE_EXECUTOR)
            )
        own = self.keys.defaults.get("tensor_parallel")
        lowered = flags.value(reading.PARALLEL["tensor_parallel"]) == "1" and _product([own]) > 1
        lowered = lowered and "{tensor_parallel" in (self.keys.command or "{tensor_parallel}")
        if lowered and "tensor_parallel" not in self.choices.values and self.keys.fewest_nodes == 1:
            self.findings.append(dropped_to_one_gpu(own, self.source.where("defaults", "tensor_parallel")))

    def _model(self, flags: reading.Flags) -> dict[str, Any]:
        named = self.keys.model
        if (repo := flags.model.text if flags.model else named) is None:
            raise Refusal(
                error(
                    "missing-key",
                    f"no model is named ({self.source.label})",
                    "Add the line `model: ORG/NAME`.",
                )
            )
        if flags.model and named and named != repo and not repo.startswith("/"):
            where = self._where(flags.model.line)
            message = f"`model` is {clip(named)}, but the command serves {clip(repo)} ({where})"
            self.findings.append(
                warning("model-differs", message, "Make them agree. The command's is the one used.")
            )
        model: dict[str, Any] = {"repo": repo}
        revision = flags.value("--revision") or (self.keys.model_revision if repo == named else None)
        if revision and not repo.startswith("/"):
            model["revision"] = revision
            flags.arguments.pop("--revision", None)
        if ":" in repo and not repo.startswith("/"):
            model["download"] = False  # `repo:quant` names one GGUF file, which vLLM picks out itself
        return model

    def _image(self) -> dict[str, Any] | None:
        if not (name := (self.keys.container or "").strip()):
            return None
        optional = {"pull": self.keys.pull_image, "build_args": self.keys.build_args}
        return {"name": name} | {key: value for key, value in optional.items() if value}

    def _map_lines(self, flags: reading.Flags) -> None:
        fewest = next(
            (key for key in ("min_nodes", "cluster_only", "mode") if self.source.data.get(key)), "command"
        )
        most = next(
            (key for key in ("solo_only", "max_nodes", "mode") if self.source.data.get(key)), "command"
        )
        theirs: dict[KeyPath, KeyPath] = {("model",): ("model",), ("image",): ("container",)}
        theirs |= {("nodes",): (fewest,), ("max_nodes",): (most,), ("script_mods",): ("mods",)}
        theirs |= {("script_mods", position): ("mods", position) for position in range(len(self.keys.mods))}
        self.lines |= {
            ours: self.source.lines[path] for ours, path in theirs.items() if path in self.source.lines
        }
        self.lines |= {("env", name): line for name, line in self.env.lines.items()}
        for name, line in flags.lines.items():
            if number := self._line(line):
                self.lines.setdefault(("args", name.removeprefix("--")), number)


def dropped_to_one_gpu(size: object, where: str) -> Finding:
    message = f"on one node, the tensor parallel size drops from {size} ({where}) to 1"
    return warning(
        "solo", message, "Nothing, if the weights fit one Spark. Otherwise list nodes with -n HEAD,WORKER."
    )


def _product(sizes: Any) -> int:
    return math.prod(int(size) for size in map(str, sizes) if re.fullmatch(r"[1-9]\d{0,3}", size))


def _overlay(defaults: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(defaults)
    for name, value in chosen.items():
        key, dot, inner = name.partition(".")
        whole = _json_object(values.get(key)) if dot else None
        values[key if whole is not None else name] = (
            value if whole is None else whole | {inner: _typed(value)}
        )
    return values


def _typed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _json_object(value: Any) -> dict[str, Any] | None:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _drafter(flags: reading.Flags, model: str) -> dict[str, Any] | None:
    speculation = _json_object(flags.value("--speculative-config")) or {}
    repo, revision = speculation.get("model"), speculation.get("revision")
    if not isinstance(repo, str) or repo == model or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo):
        return None
    return {"repo": repo} | ({"revision": revision} if revision and isinstance(revision, str) else {})


def _as_value(argument: Argument) -> Any:
    if not argument.values:
        return argument.on
    texts = [literal(text) for text in argument.values]
    return texts if len(texts) > 1 else texts[0]


# Earlier names.
Situation = UserChoices

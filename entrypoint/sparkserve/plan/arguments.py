"""Stack the sources of vLLM's flags: sparkserve's own, the recipe, the settings, EXTRA_VLLM_ARGS and `--`."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sparkserve.base.entries import Entry
from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.base.paths import run_command
from sparkserve.flags.layer import Layer, from_mapping, from_words, long_name, merge_json
from sparkserve.flags.table import FlagTable
from sparkserve.flags.values import BadValue, as_text, convert
from sparkserve.flags.words import SECRET_FLAGS, Argument, FlagSource, matches
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.templates import names_in, render
from sparkserve.settings.envfile import with_json_quoted, working_extra_args
from sparkserve.settings.general import FLAG_SETTINGS

AFTER_DASHES = "after --"

# Wrong values of these break tool calls or the weights' meaning without any error, in every recipe.
ALWAYS_ESSENTIAL = ("--tool-call-parser", "--reasoning-parser", "--tokenizer-mode", "--quantization")

# The launcher and the supervisor must know these, so they come from settings, never from flags.
_NODES = "List the nodes with -n or CLUSTER_NODES."
_RESERVED = {
    "--model": "Choose another recipe, or set MODEL_PATH.",
    "--help": "Remove it.",
    "--uds": "Use PORT; the health checks need TCP.",
    "--grpc": "Remove it; the health checks need HTTP.",
    "--master-port": "Set MASTER_PORT.",
    **dict.fromkeys(("--nnodes", "--node-rank", "--master-addr", "--headless"), _NODES),
}
GENERAL_FLAGS = {"--host": "BIND_ADDRESS", "--port": "PORT", **SECRET_FLAGS}
SETTING_OF = GENERAL_FLAGS | {flag: setting for setting, flag in FLAG_SETTINGS.items()}


@dataclass
class Arguments:
    """The flags so far. `put` and the `add_` methods change it, so a planning step calls them on a `copy`."""

    loaded: LoadedRecipe
    table: FlagTable
    folder: Path
    flags: Layer = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    from_user: set[str] = field(default_factory=set)
    """The flags whose value is the user's and not the recipe's."""

    def value(self, name: str) -> Any:
        """The flag's first value, converted. None if it is absent, or invalid and so already reported."""
        argument = self.flags.get(name)
        if argument is None or not argument.values:
            return argument.on if argument else None
        try:
            return convert(argument.flag, argument.values[0])
        except BadValue:
            return None

    def copy(self) -> "Arguments":
        return self.without()

    def without(self, *names: str) -> "Arguments":
        """A copy that lacks these flags."""
        flags = {name: argument for name, argument in self.flags.items() if name not in names}
        return replace(self, flags=flags, findings=list(self.findings), from_user=set(self.from_user))

    def put(self, name: str, value: Any, origin: str, source: FlagSource | None = None) -> None:
        """Set one flag, over any earlier value."""
        layer, findings = from_mapping({name: value}, lambda _: origin, self.table, self.folder)
        self.flags |= _from(source, layer)
        self.findings += findings

    def add_recipe(self, context: Mapping[str, Any]) -> None:
        def where(key: str) -> str:
            return self.loaded.document.where("args", key)

        rendered = {}
        for key, value in self.loaded.recipe.args.items():
            try:
                rendered[key] = render(value, context, where(key))
            except Refusal as refusal:
                self.findings += refusal.findings
        layer, findings = from_mapping(rendered, where, self.table, self.folder)
        # The `args` beside an image's own command only describe it, so they cannot make a start fail.
        self.flags |= self._admit(
            layer, [] if self.loaded.recipe.own_command else findings, FlagSource.RECIPE
        )

    def add_settings(self, values: Mapping[str, Any], from_user: Mapping[str, Entry]) -> None:
        """Add the settings' flags. The user's value replaces the recipe's flag; a default fills a gap."""
        for setting, name in FLAG_SETTINGS.items():
            if setting not in values or (setting not in from_user and name in self.flags):
                continue
            value = values[setting]
            if setting == "SERVED_MODEL_NAME":
                value = re.split(r"[,\s]+", as_text(value).strip(", "))
            if setting in from_user:
                self.from_user.add(name)
                self.put(name, value, f"{setting}, {from_user[setting].origin}", FlagSource.SETTING)
            else:
                self.put(name, value, self.loaded.document.where("settings", setting), FlagSource.RECIPE)

    def add_extra(self, entry: Entry) -> None:
        """Add the flags of EXTRA_VLLM_ARGS, and refuse each one that is set already."""
        origin = f"EXTRA_VLLM_ARGS, {entry.origin}"
        for name, argument in self._admit(
            *self._read_extra(entry.value, origin), FlagSource.EXTRA_ARGS
        ).items():
            current = self.flags.get(name)
            if current is None and name not in GENERAL_FLAGS:
                self.flags[name] = argument
                self.from_user.add(name)
            elif current and argument.flag.repeats:
                self.flags[name] = replace(current, values=current.values + argument.values)
            else:
                effect = "would erase" if argument.dotted else "would override"
                target = f"{current} ({current.origin})" if current else f"the {GENERAL_FLAGS[name]} setting"
                message = f"{argument} ({argument.origin}) {effect} {target}"
                fix = f"Remove it: EXTRA_VLLM_ARGS only adds flags. {self._how_to_change(argument)}"
                self.findings.append(error("extra-args-override", message, fix))

    def is_in_extra(self, name: str, entry: Entry) -> bool:
        """Whether EXTRA_VLLM_ARGS names this flag, in any spelling."""
        return name in self._read_extra(entry.value, entry.origin)[0]

    def add_passthrough(self, words: Sequence[str]) -> None:
        """Add the words after `--`. As a deliberate edit, they replace any flag but an essential one."""
        layer, findings = from_words(words, AFTER_DASHES, self.table, Path())
        for name, argument in self._admit(layer, findings, FlagSource.AFTER_DASHES).items():
            current = self.flags.get(name)
            if current and argument.flag.repeats:
                argument = replace(argument, values=current.values + argument.values)
            elif current and current.words() != argument.words():
                if self._is_essential(name):
                    message = f"{argument} ({AFTER_DASHES}) would replace the essential {current}"
                    self.findings.append(error("essential-flag", message, self._how_to_change(argument)))
                    continue
                if argument.dotted and isinstance(whole := self.value(name), dict):
                    # vLLM would keep the dotted keys alone; whoever types them means to change only those.
                    argument = replace(
                        argument, values=(as_text(merge_json(whole, json.loads(argument.values[0]))),)
                    )
                message = f"{argument} ({AFTER_DASHES}) replaces {current} ({current.origin})"
                self.findings.append(warning("flag-replaced", message, "Nothing, if you mean it."))
            self.flags[name] = argument
            self.from_user.add(name)

    def words(self, some: Sequence[Argument] | None = None) -> list[str]:
        words = []
        for argument in self.flags.values() if some is None else some:
            parts = [(value,) for value in argument.values] if argument.flag.repeats else [argument.values]
            if argument.flag.type == "si-size" and (number := self.value(argument.name)) is not None:
                parts = [(str(number),)]  # whoever reads the command knows only vLLM's suffixes
            for values in parts:
                words += replace(argument, values=values).words()
        return words

    def _read_extra(self, text: str, origin: str) -> tuple[Layer, list[Finding]]:
        try:
            # A command pasted over several lines keeps its backslashes.
            words = shlex.split(text.replace("\\\n", " "))
        except ValueError as problem:
            return {}, [error("bad-quoting", f"cannot split {origin}: {problem}", "Close every quote.")]
        layer, findings = from_words(words, origin, self.table, self.folder)
        if with_json_quoted(text) not in (None, text) and (fix := working_extra_args(text)):
            findings = [
                replace(f, fix=fix) if f.code in ("bad-json", "stray-argument") else f for f in findings
            ]
        return layer, findings

    def _admit(self, layer: Layer, findings: list[Finding], source: FlagSource) -> Layer:
        self.findings += findings
        for name in layer.keys() & _RESERVED.keys():
            message = f"{layer[name]} is not free to set ({layer[name].origin})"
            self.findings.append(error("reserved-flag", message, _RESERVED[name]))
        return {name: argument for name, argument in _from(source, layer).items() if name not in _RESERVED}

    def _is_essential(self, name: str) -> bool:
        return name in ALWAYS_ESSENTIAL or any(self._means(key, name) for key in self.loaded.recipe.essential)

    def _means(self, key: str, name: str) -> bool:
        return [self.table.spellings[word].name for word in matches(long_name(key), self.table)] == [name]

    def _how_to_change(self, argument: Argument) -> str:
        name, recipe = argument.name, self.loaded.recipe
        if setting := SETTING_OF.get(name):
            value = "..." if name in SECRET_FLAGS else ",".join(argument.values)
            return f"Set {setting}={value} instead."
        templates = [value for key, value in recipe.args.items() if self._means(key, name)]
        if settings := sorted(names_in(templates) & recipe.settings.keys()):
            return f"Set {' or '.join(settings)} instead."
        if self._is_essential(name):
            return (
                f"The model needs this value. If you are sure, edit a copy of {self.loaded.document.label}."
            )
        return (
            f"No setting changes it: pass it to {run_command()} after --, "
            f"or edit {self.loaded.document.label}."
        )


def _from(source: FlagSource | None, layer: Layer) -> Layer:
    return {name: replace(argument, source=source) for name, argument in layer.items()}

"""A foreign recipe's variables, from its `env` and its command, and the secrets among them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sparkserve.base.entries import NAME, clip, is_secret
from sparkserve.base.findings import Finding, error, warning
from sparkserve.base.yamlfile import Document
from sparkserve.flags.table import FlagTable
from sparkserve.flags.words import SECRET_FLAGS, Argument
from sparkserve.recipes.foreign.braces import as_word
from sparkserve.recipes.foreign.flags import Flags
from sparkserve.recipes.foreign.keys import Keys
from sparkserve.settings.rules import HOST_VARIABLES

_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*)(?::?-)?\}?")
_FIELD = re.compile(r"\{((?:config|launch)\.\w+)\}")
_FLAG_OF = {"VLLM_API_KEY": "--api-key", "API_KEY": "--api-key", "HF_TOKEN": "--hf-token"}


@dataclass
class Env:
    source: Document
    findings: list[Finding]
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def read(self, keys: Keys, defaults: Mapping[str, Any], nodes: int) -> None:
        """Read the file's `env`.

        Only sparkrun's `{config.KEY}` and `{launch.FIELD}` are filled in. `$NAME` stays text.
        """
        launch = {"model_path": keys.model, "model_revision": keys.model_revision, "num_nodes": nodes}
        fields = {f"config.{key}": as_word(value) for key, value in defaults.items()}
        fields |= {f"launch.{key}": str(value) for key, value in launch.items() if value}
        for name, value in keys.env.items():
            where = self.source.where("env", name)
            text = _FIELD.sub(
                lambda found: fields.get(found[1], found[0]), "" if value is None else as_word(value)
            )
            for unknown in _FIELD.findall(text):
                message = f"{{{unknown}}} has no value here ({where})"
                self.findings.append(
                    error("unknown-placeholder", message, "Write the value, or delete the line.")
                )
            if not NAME.fullmatch(name):
                message = f"{clip(name, 80)!r} is not a variable's name ({where})"
                self.findings.append(error("bad-recipe", message, "Use letters, digits and _."))
                continue
            self.set(name, text, self.source.lines.get(("env", name)))
            if name in self.values and not is_secret(name) and (mention := _REFERENCE.search(text)):
                report = error if name.endswith("PATH") else warning
                message = f"{name} mentions ${mention[1]}, which no shell will expand ({where})"
                self.findings.append(report("unexpanded-env", message, "Write the whole value out."))

    def set(self, name: str, text: str, line: int | None) -> None:
        whole = _REFERENCE.fullmatch(text)
        if whole and (whole[1] == name or (name in _FLAG_OF and is_secret(whole[1]))):
            return  # it only hands the user's own value on, as `.env` and `-e` do
        if name in HOST_VARIABLES:
            message = f"{name} is left out of {self.source.label}: it names another launcher's folder"
            self.findings.append(
                warning("key-not-followed", message, "Nothing; sparkserve mounts the caches.")
            )
            return
        self.values[name] = text
        if line:
            self.lines[name] = line

    def settle_secrets(self, flags: Flags, table: FlagTable, *, has_key: bool) -> None:
        """Move the file's secrets into its flags, and refuse those that need a shell.

        The planner takes every secret from the flags.
        """
        for name, flag in _FLAG_OF.items():
            if self.values.get(name, "").strip() and flag in table.spellings:  # SGLang has no --hf-token
                argument = Argument(
                    table.spellings[flag], (self.values.pop(name),), self.source.where("env", name)
                )
                flags.arguments.setdefault(flag, argument)
        for flag, argument in list(flags.arguments.items()):
            names = [name for name in _REFERENCE.findall(" ".join(argument.values)) if is_secret(name)]
            if not names:
                continue
            if setting := SECRET_FLAGS.get(flag):
                del flags.arguments[flag]
            if setting is None or (setting == "API_KEY" and not has_key):
                message = f"{flag} needs a shell for ${names[0]} ({argument.origin})"
                fix = (
                    f"Set {setting} in .env."
                    if setting
                    else "Keep secrets out of flags: anyone can read them."
                )
                self.findings.append(error("needs-shell", message, fix))

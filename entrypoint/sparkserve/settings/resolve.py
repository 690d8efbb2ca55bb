"""The one place that decides each setting's value: the command line, over `.env`, over the shell."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sparkserve.base.entries import Entry
from sparkserve.base.findings import Finding, Refusal
from sparkserve.base.paths import env_file_in
from sparkserve.settings.envfile import read_env_file
from sparkserve.settings.eugr import is_forwarded, read_eugr_keys
from sparkserve.settings.general import FLAG_SETTINGS, Settings, read_settings, setting_fields
from sparkserve.settings.rules import choose_entries, is_for_engine
from sparkserve.settings.supervision import Supervision

GENERAL_SETTINGS = frozenset((*setting_fields(Settings), *setting_fields(Supervision)))
BASE_IMAGE_SETTING = {"spark": "SPARK_BASE_IMAGE", "demo": "DEMO_BASE_IMAGE"}


@dataclass(frozen=True)
class Resolved:
    """The settings in force, and where each came from."""

    names: frozenset[str]
    """The names that are settings. Any other entry is a variable."""
    entries: Mapping[str, Entry]
    """The strongest entry of each name, even if it is blank."""
    inherited: Mapping[str, str] = field(repr=False)
    settings: Settings
    supervision: Supervision
    findings: tuple[Finding, ...]

    @property
    def given(self) -> dict[str, Entry]:
        """The entries that have a value."""
        return _with_values(self.entries)

    @property
    def engine_variables(self) -> dict[str, Entry]:
        """The user's entries that go to vLLM's environment as they are."""
        return {
            name: entry
            for name, entry in self.entries.items()
            if name not in self.names and (is_for_engine(entry) or is_forwarded(entry))
        }

    @property
    def host_env(self) -> dict[str, str]:
        """The shell's variables, under the user's entries."""
        return {**self.inherited, **{name: entry.value for name, entry in self.given.items()}}

    @property
    def api_key(self) -> str | None:
        """The key that these settings give a server: API_KEY, or else vLLM's own variable."""
        if self.settings.API_KEY:
            return self.settings.API_KEY.get_secret_value()
        entry = self.given.get("VLLM_API_KEY")
        return entry.value.strip() if entry else None


def resolve_settings(
    entries: Sequence[Entry], inherited: Mapping[str, str], recipe_settings: Collection[str] = ()
) -> Resolved:
    """Choose and check each setting. Of two `entries` the later wins, and any of them beats `inherited`."""
    names = GENERAL_SETTINGS.union(FLAG_SETTINGS, recipe_settings)
    renamed, from_shell, of_eugr = read_eugr_keys(entries, inherited)
    chosen, shadowed = choose_entries(renamed, from_shell, names)
    settings, bad_settings = read_settings(Settings, _with_values(chosen))
    supervision, bad_supervision = read_settings(Supervision, _with_values(chosen))
    findings = (*of_eugr, *shadowed, *bad_settings, *bad_supervision)
    return Resolved(names, chosen, inherited, settings, supervision, findings)


def base_image(settings: Settings, target: str) -> str | None:
    """The base that the settings name for the `spark` or `demo` image. None leaves it to the Dockerfile."""
    base: str | None = getattr(settings, BASE_IMAGE_SETTING[target])
    return base


def read_entries(folder: Path, env_file: Path | None = None) -> tuple[list[Entry], list[Finding]]:
    """The entries of `env_file`, which must exist, or else of the `.env` in force in `folder`, if any."""
    try:
        if env_file is not None:
            return read_env_file(env_file)
        if os.path.lexists(path := env_file_in(folder)):
            return read_env_file(path, ".env" if path.parent == folder else None)
    except Refusal as refusal:
        return [], list(refusal.findings)
    return [], []


def _with_values(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {name: entry for name, entry in entries.items() if not entry.blank}

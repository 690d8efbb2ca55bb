"""Compares tensors with the layout, whether they come from the files' headers or from vLLM's loader."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkserve.weights.headers import CheckpointError, TensorInfo, read_json
from sparkserve_mods.deepseek_v4.dimensions import ConfigError, read_dimensions
from sparkserve_mods.deepseek_v4.files import Files, read_files
from sparkserve_mods.deepseek_v4.layout import (
    DRAFTER_PREFIX,
    Expected,
    Format,
    drafter_tensors,
    target_tensors,
)
from sparkserve_mods.shards import abridge as abridge
from sparkserve_mods.shards import read_shards as read_shards


class Audit:
    """Checks a checkpoint's tensors one by one, and knows afterwards what was wrong, missing or left over."""

    def __init__(self, form: Format, table: Mapping[str, Expected]) -> None:
        self._form = form
        self._table = table
        self._seen: set[str] = set()
        self.faults: list[str] = []
        self.unused: list[str] = []
        """Tensors that the model has no use for and that hold no routed expert."""

    def admit(self, name: str, dtype: str, shape: tuple[int, ...]) -> Expected | None:
        """The tensor's entry if it is to be loaded. Otherwise it is added to `faults` or `unused`."""
        expected = self._table.get(name)
        if expected is None and ".experts." not in name:
            self.unused.append(name)
            return None
        if fault := self._fault(name, dtype, shape, expected):
            self.faults.append(f"{name} {fault}")
        self._seen.add(name)
        return None if fault else expected

    def missing(self) -> list[str]:
        return [f"{name} is missing" for name in self._table if name not in self._seen]

    def _fault(self, name: str, dtype: str, shape: tuple[int, ...], expected: Expected | None) -> str | None:
        if expected is None:
            return f"is an expert tensor that has no place in the {self._form.quant_method} layout"
        if name in self._seen:
            return "is in the checkpoint twice"
        if shape != expected.shape and (shape, expected.shape) != ((1,), ()):
            reason = self._form.explain(name, shape, expected)
            return f"has shape {list(shape)}, expected {list(expected.shape)}" + (
                f": {reason}" if reason else ""
            )
        if dtype not in expected.dtypes:
            return f"has dtype {dtype}, expected {' or '.join(expected.dtypes)}"
        return None


def check_settings(form: Format, settings: Any) -> list[str]:
    """What is wrong with the `quantization_config` of `config.json`."""
    method = settings.get("quant_method") if isinstance(settings, Mapping) else None
    if method != form.quant_method:
        return [f"config.json has quant_method {method!r}, and this mod loads {form.quant_method!r}"]
    # A checkpoint of rank slices nests the settings of its FP8 layers.
    if isinstance(dense := settings.get("base_quantization_config"), Mapping):
        settings = {**dense, **settings}
    return [
        f"config.json has {key} = {settings[key]!r} in quantization_config; only {value!r} is supported"
        for key, value in form.fixed_settings.items()
        if settings.get(key) not in (None, value)
    ]


def holds_drafter(headers: list[dict[str, TensorInfo]]) -> bool:
    return any(name.startswith(DRAFTER_PREFIX) for header in headers for name in header)


def audit_files(
    form: Format, table: Mapping[str, Expected], files: Files, ignored: str | None = None
) -> list[str]:
    """What the headers show to be wrong or missing. Names that begin with `ignored` are left aside."""
    audit = Audit(form, table)
    for name in (*files.tensors, *files.unsettled):
        if not (ignored and name.startswith(ignored)):
            audit.admit(name, files.tensors[name].dtype, files.tensors[name].shape)
    # The tensors of a damaged shard are not worth listing as missing.
    return abridge(audit.faults) + abridge(files.damaged or audit.missing())


def check_headers(form: Format, folder: Path) -> list[str]:
    """Why the checkpoint would not load, from `config.json` and the safetensors headers alone."""
    try:
        config = read_json(folder / "config.json")
        sizes = read_dimensions(config)
        if problems := check_settings(form, config.get("quantization_config")):
            return problems
        files = read_files(folder)
        form = form.fitted(config, files.tensors)
    except (CheckpointError, ConfigError) as problem:
        return [str(problem)]
    table = target_tensors(form, sizes)
    # A checkpoint that was stripped of its whole drafter still serves, with speculation off.
    if sizes.drafter and form.has_drafter and holds_drafter([files.tensors]):
        return audit_files(form, table | drafter_tensors(form, sizes, sizes.drafter), files)
    return audit_files(form, table, files, ignored=DRAFTER_PREFIX)

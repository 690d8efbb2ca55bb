"""Compares tensors with the layout, whether they come from the files' headers or from vLLM's loader."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkserve.weights.headers import (
    CheckpointError,
    TensorInfo,
    read_header,
    read_json,
    shard_paths,
)
from sparkserve_mods.deepseek_v4.dimensions import ConfigError, read_dimensions
from sparkserve_mods.deepseek_v4.layout import (
    DRAFTER_PREFIX,
    Expected,
    Format,
    drafter_tensors,
    target_tensors,
)

_MAX_LISTED = 8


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


def abridge(lines: list[str]) -> list[str]:
    """The first few lines, since one cause can affect a hundred thousand tensors."""
    if len(lines) <= _MAX_LISTED:
        return lines
    return [*lines[: _MAX_LISTED - 1], f"{lines[_MAX_LISTED - 1]} (and {len(lines) - _MAX_LISTED:,} more)"]


def check_settings(form: Format, settings: Any) -> list[str]:
    """What is wrong with the `quantization_config` of `config.json`."""
    method = settings.get("quant_method") if isinstance(settings, Mapping) else None
    if method != form.quant_method:
        return [f"config.json has quant_method {method!r}, and this mod loads {form.quant_method!r}"]
    return [
        f"config.json has {key} = {settings[key]!r} in quantization_config; only {value!r} is supported"
        for key, value in form.fixed_settings.items()
        if settings.get(key) not in (None, value)
    ]


def read_shards(folder: Path) -> tuple[list[dict[str, TensorInfo]], list[str]]:
    """The header of each sound shard, and what is wrong with each of the others."""
    try:
        shards = shard_paths(folder)
    except CheckpointError as problem:
        return [], [str(problem)]
    headers, damaged = [], []
    for shard in shards:
        try:
            headers.append(read_header(shard))
        except CheckpointError as problem:
            damaged.append(str(problem))
    return headers, damaged


def holds_drafter(headers: list[dict[str, TensorInfo]]) -> bool:
    return any(name.startswith(DRAFTER_PREFIX) for header in headers for name in header)


def check_headers(form: Format, folder: Path) -> list[str]:
    """Why the checkpoint would not load, from `config.json` and the safetensors headers alone."""
    try:
        config = read_json(folder / "config.json")
        sizes = read_dimensions(config)
    except (CheckpointError, ConfigError) as problem:
        return [str(problem)]
    if problems := check_settings(form, config.get("quantization_config")):
        return problems
    headers, damaged = read_shards(folder)
    table = target_tensors(form, sizes)
    # A checkpoint that was stripped of its whole drafter still serves, with speculation off.
    drafter = sizes.drafter if form.has_drafter and holds_drafter(headers) else None
    if drafter:
        table |= drafter_tensors(form, sizes, drafter)
    audit = Audit(form, table)
    for header in headers:
        for name, tensor in header.items():
            if drafter or not name.startswith(DRAFTER_PREFIX):
                audit.admit(name, tensor.dtype, tensor.shape)
    # The tensors of a damaged shard are not worth listing as missing.
    return abridge(audit.faults) + abridge(damaged or audit.missing())

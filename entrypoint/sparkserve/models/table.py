"""The model table: the architectures that the locked vLLM has. `extract.py` writes it, as `vllm.json`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

TABLE_FILE = Path(__file__).with_name("vllm.json")


@dataclass(frozen=True)
class Architecture:
    task: str
    """`generate`, `embed`, `classify`, `pool` (any other pooling), `draft` or `transcribe`."""
    module: str
    """Where vLLM implements it."""
    own_cache: bool
    """Its code keeps a state or a cache beyond plain attention's."""


@dataclass(frozen=True)
class ModelTable:
    vllm: str
    architectures: Mapping[str, Architecture]
    removed: Mapping[str, str]
    """By architecture: the last vLLM that had it."""
    suffixes: Sequence[Sequence[str]]
    """Each ending of an architecture's name, with what vLLM converts a related model to for it."""
    model_types: frozenset[str]
    """Those whose configuration loads without the repository's own code."""
    defaults: Mapping[str, Mapping[str, int]]

    def find(self, name: str) -> Architecture | None:
        """Look an architecture up as vLLM does, which also serves `XModel` by converting `XForCausalLM`."""
        if name in self.architectures:
            return self.architectures[name]
        suffix, convert = next((pair for pair in self.suffixes if name.endswith(pair[0])), ("", ""))
        for other, _ in self.suffixes if suffix else ():
            if base := self.architectures.get(name.removesuffix(suffix) + other):
                return Architecture(base.task if convert == "none" else convert, base.module, base.own_cache)
        return None


@cache
def model_table() -> ModelTable:
    data = json.loads(TABLE_FILE.read_text(encoding="utf-8"))
    return ModelTable(
        data["vllm"],
        {name: Architecture(**facts) for name, facts in data["architectures"].items()},
        data["removed"],
        data["suffixes"],
        frozenset(data["model_types"]),
        data["defaults"],
    )

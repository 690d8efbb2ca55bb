"""`launch.json`, beside the supervisor's state: what was started, for the commands that follow."""

import re
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from sparkserve.base.entries import REDACTED, shown
from sparkserve.base.files import write_atomically
from sparkserve.base.findings import refuse
from sparkserve.flags.table import locked_table
from sparkserve.recipes.mods import known_mods
from sparkserve.recipes.schema import Recipe

RECORD_FILE = "launch.json"
_PACKAGES = (
    "vllm",
    "torch",
    "triton",
    "transformers",
    "flashinfer-python",
    "nvidia-cutlass-dsl",
    "nvidia-nccl-cu13",
)

# The libraries' own switches, which a reader needs to repeat a measurement.
_TUNING = re.compile(
    r"(NCCL|GLOO|CUDA|CUTE|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|FLASHINFER|OMP|B12X|DG)_[A-Z0-9_]+"
    r"|SPARKSERVE_MODS|ALLOW_LOCK_DRIFT|MAX_JOBS|(HF_HUB|TRANSFORMERS)_OFFLINE"
)
_PRIVATE = re.compile(r"_(IP|HOST|ADDR|URL|SERVER|ENDPOINT)(_|$)|^(AZURE|AWS|S3)_")

Mode = Literal["container", "native"]


class Record(BaseModel):
    format: Literal[1] = 1
    mode: Mode
    identity: str
    url: str
    nodes: tuple[str, ...]
    argv: tuple[str, ...]
    env: dict[str, str]
    """With secrets redacted."""
    recipe: Recipe
    fingerprint: str
    versions: dict[str, str]
    model_commit: str | None = None
    """Known once the weights are checked. None for a local folder."""


def engine_versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            versions[package] = "absent"
    return versions


def write_record(folder: Path, record: Record) -> None:
    """Save the record, readable by its owner alone: the identity is a hash over the secrets too."""
    write_atomically(folder / RECORD_FILE, record.model_dump_json(indent=1), mode=0o600, sole_writer=True)


def read_record(folder: Path) -> Record | None:
    path = folder / RECORD_FILE
    try:
        return Record.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as invalid:
        message = f"{path} is damaged: {invalid.errors()[0]['msg']}"
        raise refuse("state-corrupt", message, "Start the recipe again, which writes a new one.") from None


def publishable(env: Mapping[str, str]) -> dict[str, str]:
    """The variables for a result that will be posted. Only a name known to be harmless keeps its value."""
    return {name: shown(name, value) if _is_harmless(name) else REDACTED for name, value in env.items()}


def _is_harmless(name: str) -> bool:
    known = name in locked_table().variables or any(name in mod.env for mod in known_mods().values())
    return bool(known or _TUNING.fullmatch(name)) and not _PRIVATE.search(name)

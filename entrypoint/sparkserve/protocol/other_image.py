"""The entrypoint on an image that is not ours, where it lives in a layer and a venv of its own."""

import ctypes
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sparkserve.engines.known import ENGINES
from sparkserve.recipes.schema import Recipe

LAYER = Path("/opt/sparkserve-layer")
LAYER_PYTHON = f"{LAYER}/venv/bin/python"
VERSIONS_FILE = "versions.json"
ANY_FILE = "SPARKSERVE_ANY_FILE"
"""Our layers set it: such an image, and a run.sh mod, take for granted that root will use their files."""
EUGRS_HF_HOME = "/root/.cache/huggingface"

# Unbounded compile jobs exhaust the unified memory. Our own image sets the same.
_COMPILE_LIMITS = {"MAX_JOBS": "2", "FLASHINFER_NVCC_THREADS": "1"}

_PR_SET_KEEPCAPS, _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 8, 47, 2
_CAP_DAC_OVERRIDE = 1
_CAPABILITY_VERSION_3 = 0x20080522


@contextmanager
def keeping_file_access() -> Iterator[None]:
    """Around a change of user, keep the one capability of root's that overrides file permissions.

    The engine can then write where its image's authors did, and all that it writes is still the user's.
    """
    if os.geteuid() != 0 or os.environ.get(ANY_FILE) != "1":
        yield
        return
    libc, bit = ctypes.CDLL(None, use_errno=True), 1 << _CAP_DAC_OVERRIDE
    _check(libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0))
    yield
    if os.geteuid() != 0:
        header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
        _check(libc.capset(header, (ctypes.c_uint32 * 6)(bit, bit, bit)))  # effective, permitted, inheritable
        _check(libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _CAP_DAC_OVERRIDE, 0, 0))


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), "cannot keep access to the image's files as the calling user")


def engine_variables(recipe: Recipe, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add for another image's engine.

    It sees our code only to start SGLang or to load the key check or a mod, and never our libraries.
    """
    added = {name: value for name, value in _COMPILE_LIMITS.items() if name not in env}
    needs_ours = recipe.mods or env.get("VLLM_API_KEY") or ENGINES[recipe.engine].module
    ours = [LAYER / "entrypoint"] if needs_ours else []
    if recipe.mods:
        ours.append(LAYER / "mods")
    if ours:
        added["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), *map(str, ours)]))
    if recipe.image and recipe.image.python and not recipe.image.command:
        added["PATH"] = os.pathsep.join([os.path.dirname(recipe.image.python), env.get("PATH", os.defpath)])
    return added


def versions_of(packages: Iterable[str]) -> dict[str, str]:
    installed = json.loads((LAYER / VERSIONS_FILE).read_text(encoding="utf-8"))
    return {name: installed.get(name, "absent") for name in packages}

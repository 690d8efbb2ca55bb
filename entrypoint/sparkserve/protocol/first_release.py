"""Splits a node's spec into what the first release's entrypoint can read, and the additions made since.

After `image rollback` a newer launcher starts an older image. Every image ignores a field of the spec that
it does not know, but refuses one inside the recipe or the supervision settings. So these travel as the first
release knew them, and each image puts back those additions that it understands.

`_SPEC` describes a release that has shipped, so nothing is ever added to it. Mods and devices are left
unrestricted on purpose: an image that lacks one must fail, not serve without it.
"""

import copy
import re
from typing import Any, NamedTuple

from pydantic import JsonValue


class Addition(NamedTuple):
    path: tuple[str | int, ...]
    """Keys from the top of the spec. A number at the end is a place in a list."""
    value: JsonValue


def _keys(names: str, **restricted: object) -> dict[str, object]:
    return {**dict.fromkeys(names.split()), **restricted}


# A dictionary gives the keys ("*" is any), a list its items, a pattern the words, and None admits anything.
_WEIGHTS = _keys("repo revision size_gb exclude on_disk_gb download")
_RECIPE = _keys(
    "format description device nodes cluster_only max_nodes mods script_mods args essential env cautions",
    model=_WEIGHTS,
    drafter=_WEIGHTS,
    image=_keys("name python pull build_args command takes_args port folders"),
    wheels=[_keys("name version sha256")],
    settings={"*": _keys("default description choices minimum maximum")},
    warmup=[
        re.compile(
            "sampling|topk|norm|page|gemm|gemm-fp8|gemm-fp4|gemm-mxfp8|quantize-fp4|quantize-mxfp8"
            "|fused-moe|sparse-mla|attention-(64|128|256)-(bf16|fp8)"
        )
    ],
    capabilities=[re.compile("chat|knowledge|tools|reasoning|json-schema|recall")],
    evidence=[
        _keys(
            "detail source",
            kind=re.compile("served-on-cpu|kernels-on-h100|flags-accepted|reported|run-on-spark"),
        )
    ],
)
FIRST_SUPERVISION = _keys(
    "boot_timeout hang_timeout probe_interval max_restarts restart_delay stable_after stop_timeout "
    "memory_guard_mib memory_guard_seconds boot_log_mib peer_timeout peer_silence"
)
_SPEC = {"recipe": _RECIPE, "supervision": FIRST_SUPERVISION, "*": None}


def _is_known(value: Any, shape: Any) -> bool:
    """Whether the first release knows this word, or each word among this dictionary's values."""
    if isinstance(shape, re.Pattern):
        return isinstance(value, str) and shape.fullmatch(value) is not None
    if isinstance(shape, dict) and isinstance(value, dict):
        return all(_is_known(item, shape.get(key)) for key, item in value.items())
    return True


def _trimmed(value: Any, shape: Any, path: tuple[str | int, ...], additions: list[Addition]) -> Any:
    """Return `value` without what `shape` lacks, which is appended to `additions`."""
    if isinstance(shape, dict) and isinstance(value, dict):
        fields = {}
        for key, item in value.items():
            if key in shape or "*" in shape:
                fields[key] = _trimmed(item, shape.get(key, shape.get("*")), (*path, key), additions)
            else:
                additions.append(Addition((*path, key), item))
        return fields
    if isinstance(shape, list) and isinstance(value, list):
        items: list[Any] = []
        whole_items = []
        for place, item in enumerate(value):
            if _is_known(item, shape[0]):
                items.append(_trimmed(item, shape[0], (*path, len(items)), additions))
            else:
                whole_items.append(Addition((*path, place), item))
        # These come last, since putting one back moves the items after it.
        additions += whole_items
        return items
    return value


def split(spec: dict[str, Any]) -> tuple[dict[str, Any], list[Addition]]:
    """Return a spec's JSON as the first release can read it, and what had to be left out."""
    additions: list[Addition] = []
    return _trimmed(spec, _SPEC, (), additions), additions


def with_addition(spec: dict[str, Any], addition: Addition) -> dict[str, Any]:
    """Return a copy of a spec's JSON with one addition put back."""
    whole = copy.deepcopy(spec)
    parent: Any = whole
    *steps, last = addition.path
    for step in steps:
        parent = parent[step]
    if isinstance(last, int):
        parent.insert(last, addition.value)
    else:
        parent[last] = addition.value
    return whole

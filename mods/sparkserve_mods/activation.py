"""The two vLLM entry points. They turn on the mods named in `SPARKSERVE_MODS`, and no others."""

import os
from importlib.metadata import version
from pkgutil import resolve_name

from packaging.version import Version

from sparkserve.base.findings import Finding, Refusal, error, nearest
from sparkserve.base.paths import shipped
from sparkserve.recipes.mods import Mod, known_mods

_VARIABLE = "SPARKSERVE_MODS"


def active_mods() -> list[Mod]:
    """The mods that are on, in the order given. Raises `Refusal` unless all of them can run."""
    names = list(dict.fromkeys(filter(None, map(str.strip, os.environ.get(_VARIABLE, "").split(",")))))
    if not names:
        return []
    known = known_mods()
    mods = [known[name] for name in names if name in known]
    installed = version("vllm")
    findings = [_unknown(name) for name in names if name not in known]
    findings += [_misfit(mod, installed) for mod in mods if Version(installed).public != mod.vllm]
    if len(platforms := [mod.name for mod in mods if mod.platform]) > 1:
        findings.append(
            error(
                "mod-conflict",
                f"the mods {' and '.join(platforms)} each replace vLLM's platform",
                f"Keep one of them in {_VARIABLE}.",
            )
        )
    if findings:
        raise Refusal(*findings)
    return mods


def register() -> None:
    """Turn on the active mods. Each of vLLM's processes calls this once, through `vllm.general_plugins`."""
    try:
        mods = active_mods()
    except Refusal as refusal:
        raise SystemExit(str(refusal)) from None
    for mod in mods:
        if mod.register:
            resolve_name(mod.register)()


def platform() -> str | None:
    """Name the platform class of the mod that has one, for `vllm.platform_plugins`."""
    try:
        mods = active_mods()
    except Refusal as refusal:
        # vLLM logs an Exception from here and carries on with another platform. SystemExit gets through.
        raise SystemExit(str(refusal)) from None
    return next((mod.platform for mod in mods if mod.platform), None)


def _unknown(name: str) -> Finding:
    guess = nearest(name, known_mods())
    fix = f"Did you mean {guess}?" if guess else f"The mods are: {', '.join(known_mods())}."
    return error("unknown-mod", f"{_VARIABLE} names {name!r}, which is not a mod", fix)


def _misfit(mod: Mod, installed: str) -> Finding:
    return error(
        "mod-version",
        f"the mod {mod.name} fits vLLM {mod.vllm} only, and vLLM {installed} is installed",
        f"Use the image or environment built from wheels.lock, or port the mod ({shipped('docs/mods.md')}).",
    )

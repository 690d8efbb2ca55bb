"""Serves each module that has moved under its earlier name too, as the very same object.

So `except`, pickles, patches and `python -m` keep working. It uses the standard library only, because the
image's build and the mods import the package bare. Never use an earlier name for something else.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

MOVED = {
    "container.assembly": "container.job_builder",
    "container.order": "protocol.spec",
    "container.other_image": "protocol.other_image",
    "container.record": "protocol.record",
    "container.stamp": "container.lock_drift",
    "container.supervisor.state": "protocol.state",
    "container.user": "protocol.user",
    "container.weights": "weights",
    "container.weights.cache": "weights.cache",
    "container.weights.ensure": "weights.ensure",
    "container.weights.fetch": "weights.fetch",
    "container.weights.files": "weights.files",
    "container.weights.headers": "weights.headers",
    "container.weights.hub": "weights.hub",
    "container.weights.manifest": "weights.manifest",
    "container.weights.pagecache": "weights.pagecache",
    "container.weights.preflight": "weights.preflight",
    "container.weights.progress": "base.console",
    "container.weights.quantization": "weights.quantization",
    "container.weights.source": "weights.source",
    "container.weights.verify": "weights.verify",
    "host.cluster.checkup": "host.cluster.preflight",
    "host.cluster.delivery": "host.cluster.sync.copy",
    "host.cluster.envedit": "settings.envedit",
    "host.cluster.images": "host.cluster.sync.image",
    "host.cluster.logs": "host.logs",
    "host.cluster.parcels": "host.cluster.sync.files",
    "host.cluster.roster": "host.cluster.members",
    "host.cluster.start": "host.start",
    "host.cluster.stock": "host.cluster.sync.remote",
    "host.images": "host.engine_image",
    "host.inside": "host.inspect_image",
    "image.check": "lock.check",
    "image.contents": "lock.wheel_contents",
    "image.files": "base.files",
    "image.inside": "image.run_script",
    "image.lockfile": "lock.lockfile",
    "image.native": "image.venv",
    "image.progress": "base.console",
    "image.sources": "lock.indexes",
    "image.targets": "lock.targets",
    "image.update": "lock.update",
    "image.uv": "lock.uv",
    "image.wheelhouse": "lock.wheelhouse",
    "plan.access": "plan.address",
    "plan.catalogue": "recipes.catalogue",
    "plan.engines": "plan.image_choice",
    "plan.entries": "base.entries",
    "plan.envfile": "settings.envfile",
    "plan.environment": "settings.rules",
    "plan.findings": "base.findings",
    "plan.flags": "flags",
    "plan.flags.extract": "flags.extract",
    "plan.flags.layer": "flags.layer",
    "plan.flags.table": "flags.table",
    "plan.flags.values": "flags.values",
    "plan.flags.words": "flags.words",
    "plan.flock": "base.files",
    "plan.foreign": "recipes.foreign",
    "plan.foreign.braces": "recipes.foreign.braces",
    "plan.foreign.command": "recipes.foreign.command",
    "plan.foreign.convert": "plan.convert",
    "plan.foreign.env": "recipes.foreign.env",
    "plan.foreign.flags": "recipes.foreign.flags",
    "plan.foreign.keys": "recipes.foreign.keys",
    "plan.foreign.overrides": "recipes.foreign.overrides",
    "plan.foreign.shell": "recipes.foreign.shell",
    "plan.foreign.translate": "recipes.foreign.translate",
    "plan.foreign.variables": "settings.eugr",
    "plan.images": "plan.image_choice",
    "plan.mods": "recipes.mods",
    "plan.network": "plan.placement",
    "plan.overview": "recipes.listing",
    "plan.paths": "base.paths",
    "plan.recipe": "recipes.schema",
    "plan.script_mods": "recipes.script_mods",
    "plan.settings": "settings.general",
    "plan.supervision": "settings.supervision",
    "plan.tailoring": "plan.adapt",
    "plan.templates": "recipes.templates",
    "plan.textfile": "base.files",
    "plan.tunables": "recipes.settings",
    "plan.warmup": "recipes.warmup",
    "plan.yamlfile": "base.yamlfile",
    "recipes.foreign.convert": "plan.convert",
    "recipes.foreign.variables": "settings.eugr",
    "weights.progress": "base.console",
}
"""From the earlier name to the present one, both under `sparkserve.`."""


class _Alias:
    """A finder and loader. It must come first, or Python would load a moved package's files a second time."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and rest in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_present_name(module.__name__))

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        program = f"import runpy; runpy.run_module({_present_name(name)!r}, None, '__main__', True)"
        return compile(program, name, "exec")


def _present_name(earlier: str) -> str:
    return f"{__package__}.{MOVED[earlier.partition('.')[2]]}"


def install() -> None:
    sys.meta_path.insert(0, _Alias())

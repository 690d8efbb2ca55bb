"""The image that runs a launch: ours or another, with the recipe's layers."""

import json
import subprocess
import sys
from dataclasses import asdict, replace

from sparkserve.base.console import Say as Say
from sparkserve.base.files import write_atomically
from sparkserve.base.findings import refuse, warning
from sparkserve.engines.known import ENGINES
from sparkserve.host import layers
from sparkserve.host.inspect_image import look_inside, read_flags
from sparkserve.image import docker
from sparkserve.image.build import BuildOptions, build_image, ensure_image
from sparkserve.image.tags import require_image
from sparkserve.plan.image_choice import Engine, engine_file, remembered
from sparkserve.plan.launch import Launch
from sparkserve.recipes.schema import Image
from sparkserve.recipes.sources.scripts import new_scripts
from sparkserve.settings.general import Settings
from sparkserve.settings.resolve import base_image


def image_for(launch: Launch, say: Say, *, afresh: bool = False) -> str:
    """The tag of the image that runs `launch`, built if need be. `afresh` pulls and builds regardless."""
    recipe, tag = launch.recipe, _engine_image(launch, say, afresh)
    if recipe.image is None:
        return tag
    return layers.with_entrypoint(tag, recipe.image_python, afresh=afresh, engine=recipe.engine)


def build_options(settings: Settings, target: str) -> BuildOptions:
    """How the settings ask for the project's `spark` or `demo` image to be built."""
    snapshot = settings.APT_SNAPSHOT if target == "spark" else None
    return BuildOptions(target, base_image(settings, target), apt_snapshot=snapshot)


def examine(launch: Launch, say: Say) -> Engine:
    """Get the recipe's image with its mods, and read its flag table unless that is known already."""
    recipe, tag = launch.recipe, _engine_image(launch, say, afresh=False)
    image_id = require_image(tag)["Id"]
    digest = _digest(recipe.image) if recipe.image else None
    if (known := remembered(recipe)) and known.image_id == image_id:
        return replace(known, digest=digest)
    inside, title = look_inside(tag, recipe.image_python, recipe.engine), ENGINES[recipe.engine].title
    flags, complete = None, False
    if not (recipe.image and recipe.image.command and not recipe.image.takes_args):
        say(f"Reading the flags of the {title} in {tag}. This happens once for each image.")
        flags, complete, cause = read_flags(inside, gpu=recipe.device == "gpu", engine=recipe.engine)
        if flags is None:
            message = f"the {title} in {tag} did not give its flags: {cause}"
            say(str(warning("flags-unknown", message, "Nothing; unknown flags and values only warn.")))
    engine = Engine(image_id, flags, complete, "vllm.platform_plugins" in inside.plugins, digest)
    (path := engine_file(recipe)).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(asdict(engine)))
    return engine


def _engine_image(launch: Launch, say: Say, afresh: bool) -> str:
    recipe, settings = launch.recipe, launch.settings
    if recipe.image:
        base = recipe.image.name
        if not docker.inspect("image", base) or (afresh and not recipe.image.is_local_tag):
            _pull(recipe.image, say)
    else:
        options = build_options(settings, "spark" if recipe.device == "gpu" else "demo")
        if afresh:
            base = build_image(replace(options, no_cache=True))
        else:
            base = ensure_image(options.target, options.base, options.apt_snapshot)
    env = {name: value for name, value in launch.nodes[0].env.items() if name in recipe.env}
    for script in new_scripts(recipe.script_mods):
        say(str(script.finding))
        script.mark_named()
    return layers.with_changes(base, recipe, env, afresh=afresh)


def _pull(image: Image, say: Say) -> None:
    if image.is_local_tag:
        raise refuse(
            "needs-image", f"{image.name} is not on this machine", "Build it, or name another with -t."
        )
    say(f"Pulling {image.name}...")
    with docker.start("pull", "--", image.name, stdout=sys.stderr.fileno(), stderr=subprocess.PIPE) as pull:
        errors = pull.communicate()[1].decode(errors="replace").strip()
    if pull.returncode:
        fix = "Check the name, the network and `docker login`. Or `docker load` a copy, and name it with -t."
        raise refuse("image-unavailable", f"cannot pull {image.name}: {errors[-500:]}", fix)


def _digest(image: Image) -> str | None:
    digests = require_image(image.name)["RepoDigests"] or ()
    repository = image.name.rpartition("/")[2].partition("@")[0].partition(":")[0]
    return next((str(each) for each in digests if each.partition("@")[0].endswith(repository)), None)

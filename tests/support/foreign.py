"""Foreign recipes as text, and the `run` command line in this process."""

import argparse
import textwrap
from dataclasses import replace

from sparkserve.cli import run_options
from sparkserve.plan.planner import make_plan

DEFAULTS = (
    "{port: 8000, host: 127.0.0.1, tensor_parallel: 2, gpu_memory_utilization: 0.8, max_model_len: 4096}"
)
USUAL = (
    "vllm serve org/model --host {host} --port {port} -tp {tensor_parallel} \\\n"
    "  --gpu-memory-utilization {gpu_memory_utilization} --max-model-len {max_model_len}"
)


def eugr(command=USUAL, more="", *, defaults=DEFAULTS, container="sparkserve", version=1):
    """The command starts on line 6. `sparkserve` as the image keeps notices about images out of the way."""
    head = f"recipe_version: {version}\nmodel: org/model\ncontainer: {container}\ndefaults: {defaults}\n"
    return f"{head}command: |\n{textwrap.indent(command, '  ')}\n{more}"


def flags(result, rank=0):
    """Each flag of the planned command, with its values joined."""
    found, name = {}, None
    for word in result.launch.nodes[rank].argv[3:]:
        if word.startswith("--"):
            assert word not in found
            found[name := word] = ""
        else:
            found[name] = f"{found[name]} {word}".strip()
    return found


def parse(*words):
    parser = argparse.ArgumentParser()
    run_options.configure(parser)
    return run_options.parse(parser, list(map(str, words)))


def run(folder, recipe, *words, env=""):
    """The plan of `run-recipe.sh RECIPE WORDS --dry-run`. `recipe` is a name or a file's text."""
    (folder / "env").write_text(env)
    if "\n" in recipe:
        (folder / "mine.yaml").write_text(recipe)
        recipe = folder / "mine.yaml"
    request = run_options.request_of(parse(recipe, "--config", folder / "env", *words))
    return make_plan(replace(request, folder=folder, inherited={"CUTE_DSL_ARCH": "sm_121a"}))

"""Ask another image about its Python and its engine, in a throw-away container without a network."""

import json
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.findings import refuse
from sparkserve.engines.known import ENGINES
from sparkserve.flags import extract
from sparkserve.image import docker
from sparkserve.lock.targets import TARGETS, Target

_PATIENCE = 600

# The Python that the `vllm` command names in its first line, or else the one beside it.
_FIND_PYTHON = """
python=$1
if [ -z "$python" ] && vllm=$(command -v vllm); then
    read -r python < "$vllm"; python=${python#??}
    case $python in *python*) ;; *) python=${vllm%/*}/python3; [ -x "$python" ] || python= ;; esac
fi
exec ${python:-python3} -
"""
_SURVEY = """
import json, platform, shutil, sys
from importlib.metadata import distributions
from importlib.util import find_spec
found = [each for each in reversed(list(distributions())) if each.metadata["Name"]]
print(json.dumps({
    "python": sys.executable,
    "version": "%d.%d" % sys.version_info[:2],
    "machine": platform.machine(),
    "others": {name: shutil.which("python" + name) for name in ("3.12", "3.11")},
    "has_vllm": find_spec("vllm") is not None,
    "has_sglang": find_spec("sglang") is not None,
    "versions": {each.metadata["Name"].lower().replace("_", "-"): each.version for each in found},
    "plugins": sorted({
        entry.group for each in found for entry in each.entry_points
        if entry.group.startswith("vllm.") and not entry.value.startswith(("vllm.", "sparkserve_mods."))
    }),
}))
"""


@dataclass(frozen=True)
class ImageSurvey:
    image: str
    python: str
    version: str
    machine: str
    others: Mapping[str, str | None]
    """The image's other interpreters, by version."""
    has_vllm: bool
    versions: Mapping[str, str]
    plugins: Sequence[str]
    """The groups in which packages other than vLLM and ours register plugins."""
    has_sglang: bool = False

    @property
    def target(self) -> Target:
        return Target(self.machine, self.version)

    def entrypoint_python(self) -> tuple[str, Target]:
        """Choose a Python for which the lock has our libraries. It need not be the one that runs vLLM."""
        for version, python in [(self.version, self.python), *self.others.items()]:
            if python and (target := Target(self.machine, version)) in TARGETS:
                return python, target
        raise refuse(
            "unsupported-target",
            f"{self.image} has Python {self.version} on {self.machine}; our entrypoint needs 3.11 or 3.12",
            "Add a run.sh mod that installs python3.12 beside it, or use another image.",
        )


def look_inside(image: str, python: str | None, engine: str = "vllm") -> ImageSurvey:
    answered, text = _ask(image, ["--entrypoint=sh"], ["-c", _FIND_PYTHON, "sh", python or ""], _SURVEY)
    title = ENGINES[engine].title
    fix = f"Check that it has {title}, for this processor. A recipe can name its Python in `image.python`."
    if not answered:
        raise refuse("not-a-vllm-image", f"cannot run Python in {image}: {text}", fix)
    inside = ImageSurvey(image, **json.loads(text.strip().rpartition("\n")[2]))
    if not (inside.has_vllm if engine == "vllm" else inside.has_sglang):
        raise refuse("not-a-vllm-image", f"{inside.python} in {image} has no {title}", fix)
    return inside


def read_flags(inside: ImageSurvey, *, gpu: bool, engine: str = "vllm") -> tuple[str | None, bool, str]:
    """The flag table's text, whether it includes the plugins' values, and why there is none.

    An older vLLM builds its parser only beside a GPU, and a plugin may load only there.
    """
    program, cause = Path(extract.__file__).read_text(encoding="utf-8"), ""
    on_cpu = ["--env=VLLM_TARGET_DEVICE=cpu"]
    attempts = [(["--gpus=all"], True), (on_cpu, True)] if gpu else [(on_cpu, True)]
    if inside.plugins:
        attempts.append((on_cpu, False))
    for options, plugins in attempts:
        arguments = ["-", extract.AS_INSTALLED] if plugins else ["-"]
        arguments += [extract.SGLANG] if engine == "sglang" else []
        answered, text = _ask(inside.image, [f"--entrypoint={inside.python}", *options], arguments, program)
        if answered and (start := text.find(extract.OPENING)) >= 0:
            return text[start:], plugins, ""
        cause = text
    return None, False, cause


def _ask(image: str, options: Sequence[str], arguments: Sequence[str], program: str) -> tuple[bool, str]:
    """Whether it ended well, and its output or else its last words."""
    name = f"sparkserve-look-{uuid.uuid4().hex[:12]}"
    isolated = ("--rm", "--interactive", f"--name={name}", "--network=none", "--workdir=/", "--pull=never")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with docker.start("run", *isolated, *options, image, *arguments, **pipes) as process:
        try:
            output, errors = process.communicate(program.encode(), _PATIENCE)
        except subprocess.TimeoutExpired:
            return False, f"no answer in {_PATIENCE} s"
        finally:
            if process.poll() is None:
                docker.attempt("rm", "--force", name)
    if process.returncode:
        return False, errors.decode(errors="replace").strip().rpartition("\n")[2][:500]
    return True, output.decode(errors="replace")


# Earlier names.
Inside = ImageSurvey

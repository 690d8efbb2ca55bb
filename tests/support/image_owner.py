"""Someone with an image and recipes of their own."""

import re
import uuid
from contextlib import contextmanager

from sparkserve.image.docker import attempt
from sparkserve.lock.wheelhouse import default_wheelhouse
from tests.support.images import docker, image_name
from tests.support.serving import Cli


class Owner(Cli):
    """It notes the layers that are built for them."""

    def __init__(self, folder, image):
        super().__init__(folder, SPARKSERVE_HOME=folder / "home", PIP_FIND_LINKS=folder / "wheels")
        self.image, self.layers = image, []
        self.recipe = folder / "checkout/recipes" / f"theirs-{uuid.uuid4().hex[:8]}.yaml"
        self.recipe.parent.mkdir(parents=True)
        (folder / "wheels").mkdir()
        self.env_file.write_text("MEMORY_GUARD_MIB=1\n")  # other work on the machine must not trip it

    def run(self, name, *words, status=0, **options):
        result = super().run(name, *words, status=None, **options)
        self.layers += re.findall(r"Building (sparkserve-layer:\S+)", result.stderr)
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result

    def mod(self, name, script, **files):
        folder = self.folder / "checkout/mods" / name
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in {"run.sh": script, **files}.items():
            (folder / file).write_text(text)
        return folder

    def build_image(self, dockerfile, **files):
        (context := self.folder / "image").mkdir()
        for name, text in {"Dockerfile": dockerfile, **files}.items():
            (context / name).write_text(text)
        docker("build", "--network=none", "--tag", self.image, context)

    @property
    def container(self):
        (only,) = docker(
            "ps", "--all", "--quiet", f"--filter=label=sparkserve.recipe={self.recipe.stem}"
        ).split()
        return only


@contextmanager
def image_owner(folder):
    with image_name() as name:
        owner = Owner(folder, name)
        (folder / "home").mkdir()
        default_wheelhouse().mkdir(parents=True, exist_ok=True)
        owner.env["PIP_FIND_LINKS"] += f" {default_wheelhouse()}"  # nothing is downloaded twice
        try:
            yield owner
        finally:
            owner.run("stop", status=None)
            for layer in reversed(owner.layers):
                attempt("image", "rm", layer)  # one that failed to build is not there

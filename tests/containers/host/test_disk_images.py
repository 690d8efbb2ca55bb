"""Which images and compile caches `prune` takes, in a repository and a volume of the test's own."""

import os

from sparkserve.host.disk.images import compile_items, find_images
from sparkserve.image import tags
from tests.support.images import container_of, docker, image_name


def test_only_images_that_nothing_needs_go(base_image):
    with image_name() as name:

        def build(tag, base, fingerprint=""):
            label = f"LABEL {tags.FINGERPRINT_LABEL}={tag}" if fingerprint else ""
            dockerfile = f"FROM {base}\nRUN echo {name} {tag} > /{tag}\n{label}"
            docker("build", "--network=none", f"--tag={name}:{tag}", "-", input=dockerfile)
            return f"{name}:{tag}"

        old_engine, engine = (build(f"engine-{letter * 12}", base_image) for letter in "ab")
        oldest, in_container, previous, latest = (
            build(f"{letter * 12}-{'0' * 8}", base, "yes")
            for letter, base in zip("1234", (old_engine, engine, engine, engine), strict=True)
        )
        docker("tag", previous, f"{name}:previous")
        docker("tag", latest, f"{name}:latest")
        in_volume = ("run", "--rm", "--network=none", f"--volume={name}:/v", base_image, "sh", "-c")
        try:
            docker(
                *in_volume,
                f"mkdir -p /v/{os.getuid()} && cd /v/{os.getuid()} && mkdir .cache {'1' * 12} {'3' * 12}",
            )
            with container_of(in_container):
                images = find_images([], [name])
                items = [*compile_items(images, name), *(image.item for image in images)]
                going = [item for item in items if not item.spared]
                assert [item.name for item in going] == [f"{name}/{'1' * 12}", oldest, old_engine]
                assert going[1].size < 1 << 20 < going[2].size
                for item in going:
                    item.remove()
            assert docker(*in_volume, f"ls -A /v/{os.getuid()}").split() == [".cache", "3" * 12]
        finally:
            docker("volume", "rm", name)
        assert {image.item.name for image in find_images([], [name])} == {
            engine,
            in_container,
            previous,
            latest,
        }
        assert tags.use(f"{name}:previous") == previous

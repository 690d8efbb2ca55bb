"""The real Dockerfile on the local base, with a lock of four tiny wheels."""

import shutil
import socket
from dataclasses import dataclass
from pathlib import Path

import pytest

from sparkserve.base.paths import project_root
from sparkserve.image import tags
from sparkserve.image.docker import inspect, labels
from sparkserve.image.fingerprint import project_files
from tests.support.images import (
    container_of,
    docker,
    file_hashes,
    image_name,
    local_base,
    remove_images,
    run_in,
)
from tests.support.wheels import Commands, flip_byte, loopback_index, make_wheel, write_lock

SITE = "/opt/venv/lib/python3*/site-packages"


@dataclass
class Project:
    commands: Commands
    wheels: Path
    lock: Path
    name: str
    image: str = ""

    def build(self, *options, status=0):
        usual = (
            "--base",
            local_base(),
            "--name",
            self.name,
            "--lock",
            self.lock,
            "--find-links",
            self.wheels,
        )
        return self.commands.run("image", "build", "demo", *usual, *options, status=status)

    def verify(self, subject, *options, status=0):
        report = self.commands.json("image", "verify", subject, "--lock", self.lock, *options, status=status)
        return report, {
            (entry["kind"], entry["path"].split("site-packages/")[-1]) for entry in report["differences"]
        }


@pytest.fixture(scope="module")
def project(docker_engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    app = {"app/__init__.py": "def main(): print('hello')", "app/doomed.py": "", "stray.py": "OWNER = 'app'"}
    app |= {
        "app-1.0.data/scripts/tool": "#!python\nprint('tool')\n",
        "app-1.0.data/data/share/app.txt": "text",
    }
    wheels = [
        make_wheel(folder / "index", "app", files=app, scripts="hello = app:main"),
        make_wheel(folder / "index", "rival", files={"stray.py": "OWNER = 'rival'"}),
        make_wheel(folder / "index", "lib"),
        make_wheel(folder / "index", "other"),
    ]
    with image_name() as name:
        project = Project(Commands(folder), folder / "index", write_lock(folder / "x.lock", *wheels), name)
        project.image = project.build().stdout.strip()
        yield project


def engine_files(image):
    files = file_hashes(image, "/opt/venv")
    return {path: digest for path, digest in files.items() if "sparkserve" not in path}


def test_the_image_knows_its_fingerprint_and_serves_any_user(project):
    fingerprint = project.image.partition(":")[2]
    assert labels(inspect("image", project.image))["org.opencontainers.image.revision"] == fingerprint
    script = (
        "cat /opt/venv/sparkserve-stamp.json; hello; tool; echo $CUTE_DSL_ARCH; "
        "python -c 'import sparkserve_mods, importlib.metadata as m; "
        'print(*m.entry_points(group="vllm.platform_plugins").names)\''
    )
    output = docker("run", "--rm", "--user=4321", "--entrypoint=sh", project.image, "-c", script).splitlines()
    assert fingerprint in output[0]
    assert output[1:] == ["hello", "tool", "sm_121a", "sparkserve"]


def test_a_plain_build_downloads_and_installs_the_same_bytes(project, tmp_path):
    """As Compose does it: from a checkout, with no wheelhouse. The first transfer breaks."""
    for name, source in {
        **project_files(project.lock),
        ".dockerignore": project_root() / ".dockerignore",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, tmp_path / name)
    (tmp_path / ".env").write_text("API_KEY=secret\n")
    with loopback_index(project.wheels) as index, image_name() as name:
        index.cut_after, index.cuts_once = 10, True
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {index.url}\n")
        secret, base = f"--secret=id=pip-conf,src={tmp_path / 'pip.conf'}", f"DEMO_BASE_IMAGE={local_base()}"
        docker(
            "build",
            "--no-cache",
            "--network=host",
            secret,
            "--build-arg",
            base,
            "--target=demo",
            "-t",
            name,
            tmp_path,
        )
        assert engine_files(name) == engine_files(project.image)
        held = run_in(name, "cd /opt/sparkserve; find . -type f ! -name '*.pyc' -printf '%P\\n'").splitlines()
        copied = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
        assert set(held) == copied - {".env", ".dockerignore", "pip.conf"}

        # What `lock update` does, so that Compose's next build cannot take the way back with it
        docker("tag", name, f"{name}:compose")
        docker("image", "rm", f"{name}:latest")
        kept = tags.keep_composed(name)
        docker("tag", project.image, f"{name}:compose")
        assert project.commands.run("image", "rollback", name).stdout.strip() == kept
        assert kept.partition(":")[2] in run_in(kept, "cat /opt/venv/sparkserve-stamp.json")


def test_a_flipped_byte_stops_the_build_and_names_the_wheel(project, tmp_path):
    shutil.copytree(project.wheels, tmp_path / "house")
    flip_byte(tmp_path / "house" / "lib-1.0-py3-none-any.whl")
    with image_name() as name:
        refusal = project.build("--wheelhouse", tmp_path / "house", "--name", name, status=1).stderr
        assert "error: lib-1.0-py3-none-any.whl in" in refusal
        assert docker("image", "ls", "--quiet", name) == ""


def test_a_base_that_cannot_be_had_is_refused_before_any_wheel(project, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        base = f"127.0.0.1:{closed.getsockname()[1]}/base@sha256:{'0' * 64}"
        refusal = project.build("--base", base, "--wheelhouse", tmp_path / "house", status=1).stderr
    assert "[base-image-unavailable]" in refusal
    assert not (tmp_path / "house").exists()


def test_the_spark_target_refuses_a_base_without_nvcc(project):
    arguments = ("--base", local_base(), "--name", project.name, "--lock", project.lock)
    assert (
        "error: the base has no working"
        in project.commands.run("image", "build", *arguments, status=1).stderr
    )


def test_verify_then_freeze_then_rebuild(project, tmp_path):
    report, differences = project.verify(project.image, "--as-built")
    assert (differences, report["wheels_read"], report["findings"]) == (set(), 4, [])

    loser = "app" if "rival" in run_in(project.image, f"cat {SITE}/stray.py") else "rival"
    newer = make_wheel(tmp_path, "lib", "2.0")
    with container_of(project.image) as container, image_name() as name:
        docker("cp", newer, f"{container}:/tmp")
        changes = f"""cd {SITE}; echo '# patched' >> app/__init__.py; rm app/doomed.py
            echo 'X = 1' > app/new.py
            printf "OWNER = '{loser}'" > stray.py; python -c 'import app.new, stray'
            python -m zipfile -e /usr/share/python-wheels/pip-*.whl /tmp/pip
            PYTHONPATH=/tmp/pip python -m pip install -q --no-index /tmp/{newer.name}
            dpkg --remove --force-depends libnuma1"""
        docker("exec", container, "sh", "-ec", changes)
        _, differences = project.verify(container, "--as-built", status=1)
        assert {entry for entry in differences if ".dist-info/" not in entry[1]} == {
            *[("changed", "app/__init__.py"), ("changed", "stray.py"), ("changed", "lib.py")],
            *[("lost", "app/doomed.py"), ("added", "app/new.py")],
            ("lost", f"system package libnuma1:{inspect('image', project.image)['Architecture']}"),
        }
        assert ("added", "lib-2.0.dist-info/METADATA") in differences

        sources = "find /opt/venv -type f ! -name '*.pyc' ! -path '*.dist-info/*' ! -name '*.json'"
        sources += " | sort | xargs sha256sum"
        working = docker("exec", container, "sh", "-c", sources)
        docker("stop", container)
        frozen = project.commands.json("lock", "freeze", container, "--output", tmp_path / "frozen")
        assert {(entry["kind"], Path(entry["path"]).name) for entry in frozen["differences"]} == {
            *[("changed", "__init__.py"), ("changed", "stray.py"), ("lost", "doomed.py"), ("added", "new.py")]
        }
        assert f"the copy of {loser} won" in str(frozen["differences"])

        project.commands.run("lock", "check", frozen["lock"])
        rebuilt = project.build("--lock", frozen["lock"], "--name", name).stdout.strip()
        assert run_in(rebuilt, sources) == working
        report, differences = project.verify(rebuilt, "--as-built")
        assert (differences, report["wheels_read"]) == (set(), 5)
        assert "another lock" in str(project.verify(rebuilt, status=1)[0]["findings"])


def test_verify_does_not_trust_a_record_made_after_the_change(project):
    forge = (
        f"echo '# patched' >> $(echo {SITE}/lib.py); cd /opt/sparkserve/entrypoint/sparkserve/image/steps; "
        "python3 -B inventory.py /opt/venv > /opt/inventory/engine.jsonl"
    )
    with container_of(project.image) as container, image_name() as name:
        docker("exec", container, "sh", "-ec", forge)
        docker("commit", container, name)
        assert project.verify(name, "--as-built", status=1)[1] == {("changed", "lib.py")}


def test_foreign_subjects_are_refused(project):
    assert "[cannot-inspect]" in project.commands.run("image", "verify", local_base(), status=1).stderr
    assert (
        "[image-missing]"
        in project.commands.run("lock", "freeze", f"{project.name}:nothing", status=1).stderr
    )
    wrong_python = ("lock", "freeze", project.image, "--python", "python9")
    assert "--python PATH" in project.commands.run(*wrong_python, status=1).stderr


def test_going_back_is_one_command(project, tmp_path):
    lock = write_lock(tmp_path / "new.lock", make_wheel(project.wheels, "lib", "3.0"))
    known_good = tags.lasting_name(f"{project.name}:latest")
    roll_back = ("image", "rollback", project.name, "--lock", lock)
    assert project.commands.run(*roll_back).stdout.strip() == known_good

    assert project.build("--lock", lock).stdout.strip() != known_good
    assert tags.chosen(project.name) is None
    assert project.commands.run(*roll_back).stdout.strip() == known_good
    assert tags.chosen(project.name) == known_good


def test_an_image_is_exported_and_imported(project, tmp_path):
    """A one-file image: saving a base takes half a minute on some storage drivers."""
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /\n")
    with image_name() as name:
        docker("build", "--tag", f"{name}:one", tmp_path)
        original = inspect("image", f"{name}:one")["Id"]
        project.commands.run("image", "export", "--image", f"{name}:one", tmp_path / "image.zip")
        remove_images(name)

        shutil.copyfile(tmp_path / "image.zip", tmp_path / "damaged.zip")
        flip_byte(tmp_path / "damaged.zip", 2000)
        assert "damaged" in project.commands.run("image", "import", tmp_path / "damaged.zip", status=1).stderr
        assert inspect("image", f"{name}:one") is None
        assert project.commands.run("image", "import", tmp_path / "image.zip").stdout == f"{name}:one\n"
        assert inspect("image", f"{name}:one")["Id"] == original

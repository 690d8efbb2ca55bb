import json
import zipfile

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.image.transfer import export_wheels, import_archive
from tests.support.wheels import flip_byte, make_wheel


@pytest.fixture
def wheels(tmp_path):
    return [make_wheel(tmp_path / "here", name) for name in ("one", "two")]


@pytest.fixture
def archive(tmp_path, wheels):
    export_wheels(wheels, tmp_path / "wheels.zip")
    return tmp_path / "wheels.zip"


def stored(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.whl")}


def test_wheels_arrive_as_they_left_and_twice_is_harmless(tmp_path, archive):
    for _ in range(2):
        import_archive(archive, tmp_path / "there")
        assert stored(tmp_path / "there") == stored(tmp_path / "here")


def test_one_flipped_byte_is_named_and_nothing_is_stored(tmp_path, archive):
    flip_byte(archive, archive.read_bytes().index(b"two.py"))
    with pytest.raises(Refusal, match=r"nothing was imported: wheels/two-1\.0"):
        import_archive(archive, tmp_path / "there")
    assert not stored(tmp_path / "there")


def test_an_archive_cut_short_is_refused(tmp_path, archive):
    archive.write_bytes(archive.read_bytes()[:-300])
    with pytest.raises(Refusal, match="archive-damaged"):
        import_archive(archive, tmp_path / "there")


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ({"format": 2}, "Update sparkserve"),
        ({"format": 1, "images": [], "sha256": {"wheels/../x.whl": ""}}, "it lists"),
        ([], "archive-damaged"),
    ],
)
def test_other_archives_are_refused(tmp_path, manifest, words):
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as other:
        other.writestr("sparkserve.json", json.dumps(manifest))
    with pytest.raises(Refusal, match=words):
        import_archive(tmp_path / "other.zip", tmp_path / "there")


def test_nothing_is_overwritten(tmp_path, wheels, archive):
    with pytest.raises(Refusal, match="output-exists"):
        export_wheels(wheels, archive)
    make_wheel(tmp_path / "there", "two", files={"two.py": "mine"})
    before = stored(tmp_path / "there")
    with pytest.raises(Refusal, match="wheel-exists"):
        import_archive(archive, tmp_path / "there")
    assert stored(tmp_path / "there") == before

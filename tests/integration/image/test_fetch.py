import random
import time

import pytest

from tests.support.wheels import Commands, flip_byte, make_wheel, write_lock

SIZE = 2**20


@pytest.fixture
def big(index):
    return make_wheel(index.folder, "big", files={"big.bin": random.Random(0).randbytes(SIZE)})


@pytest.fixture
def lock(tmp_path, index, big):
    return write_lock(tmp_path / "some.lock", big, make_wheel(index.folder, "small"))


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


@pytest.mark.parametrize("html", [False, True])
def test_a_full_wheelhouse_needs_no_network_and_is_never_pruned(commands, index, lock, html):
    index.html = html
    unrelated = make_wheel(commands.wheelhouse, "small", "0.9")
    assert "2 new" in commands.run("lock", "fetch", lock).stdout
    index.requests.clear()
    assert "0 new" in commands.run("lock", "fetch", lock).stdout
    assert index.requests == []
    assert names(commands.wheelhouse) == sorted([*names(index.folder), unrelated.name])


def test_a_killed_fetch_leaves_no_bad_file_and_resumes(commands, index, lock, big):
    index.cut_after = SIZE // 2
    index.hang_up.clear()
    partial = commands.wheelhouse / f"{big.name}.part"
    with commands.start("lock", "fetch", lock) as process:
        while not partial.exists() or partial.stat().st_size < SIZE // 2:
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert not (commands.wheelhouse / big.name).exists()

    index.cut_after, index.bytes_sent = None, 0
    commands.run("lock", "fetch", lock)
    assert index.bytes_sent < SIZE * 0.6
    assert (commands.wheelhouse / big.name).read_bytes() == big.read_bytes()
    assert names(commands.wheelhouse) == names(index.folder)


@pytest.mark.parametrize(
    ("leftover", "ranges", "cut_after"),
    [(b"junk", True, None), (b"junk", False, None), (b"x" * 2 * SIZE, True, None), (b"", True, SIZE // 8)],
    ids=["wrong start", "no ranges", "too long", "connection keeps dropping"],
)
def test_awkward_transfers_end_in_the_right_file(commands, index, lock, big, leftover, ranges, cut_after):
    index.ranges, index.cut_after = ranges, cut_after
    commands.wheelhouse.mkdir(parents=True)
    (commands.wheelhouse / f"{big.name}.part").write_bytes(leftover)
    commands.run("lock", "fetch", lock)
    assert (commands.wheelhouse / big.name).read_bytes() == big.read_bytes()


def test_other_bytes_from_the_index_never_get_the_name(commands, index, lock, big):
    index.substitutes[big.name] = b"overwritten"
    assert "the index sent other bytes" in commands.run("lock", "fetch", lock, status=1).stderr
    assert names(commands.wheelhouse) == ["small-1.0-py3-none-any.whl"]


def test_a_wheel_gone_from_the_index_is_named_and_can_be_supplied(commands, lock, big, tmp_path):
    (tmp_path / "drawer").mkdir()
    big.rename(tmp_path / "drawer" / big.name)
    [finding] = commands.json("lock", "fetch", lock, status=1)["findings"]
    assert "big==1.0" in finding["message"]
    assert all(way in finding["fix"] for way in ("--find-links", "PIP_EXTRA_INDEX_URL", "image import"))
    assert "1 new" in commands.run("lock", "fetch", lock, "--find-links", "drawer").stdout


def test_a_damaged_wheel_is_named_and_set_aside_only_when_asked(commands, lock, big):
    commands.run("lock", "fetch", lock)
    flip_byte(commands.wheelhouse / big.name)
    assert big.name in commands.run("lock", "fetch", lock, status=1).stderr
    commands.run("lock", "fetch", lock, "--repair")
    assert (commands.wheelhouse / big.name).read_bytes() == big.read_bytes()
    assert len(list(commands.wheelhouse.glob("*.replaced"))) == 1


def test_a_password_in_pips_settings_is_used_and_never_shown(tmp_path, index, lock):
    index.password = "me:hunter2"
    refused = Commands(tmp_path, index.url.replace("//", "//me:hunter3@")).run(
        "lock", "fetch", lock, status=1
    )
    assert "HTTP 401" in refused.stderr
    assert "hunter" not in refused.stderr
    Commands(tmp_path, index.url.replace("//", "//me:hunter2@")).run("lock", "fetch", lock)


def test_a_wheelhouse_is_carried_to_a_machine_with_no_index(commands, lock, tmp_path):
    (tmp_path / "other").mkdir()
    other = Commands(tmp_path / "other")
    commands.run("image", "export", "--wheels", "--lock", lock, "wheels.zip")
    other.run("image", "import", tmp_path / "wheels.zip")
    assert "2 wheels" in other.run("lock", "fetch", lock).stdout

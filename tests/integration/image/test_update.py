import random

from sparkserve.lock.lockfile import load_lock
from sparkserve.lock.targets import TARGETS
from tests.support.wheels import make_wheel, write_lock

UPDATE = ("lock", "update", "--lock", "wheels.lock")


def test_versions_move_only_when_asked(commands, index, tmp_path):
    (tmp_path / "wheels.in").write_bytes(b"\xef\xbb\xbfapp\r\n")
    make_wheel(index.folder, "app", requires=["lib", "six; python_version >= '3.12'"])
    make_wheel(index.folder, "six")
    for tag in ("py3-none-any", "cp312-cp312-manylinux_2_28_aarch64"):
        make_wheel(index.folder, "lib", tag=tag)
    assert commands.run(*UPDATE).stdout.splitlines() == [
        "added    app 1.0, required by wheels.in",
        "added    lib 1.0, required by app",
        "added    six 1.0, required by app",
    ]
    _, lib, six = load_lock(tmp_path / "wheels.lock").pins
    assert [len(target.fitting(lib.wheel_names)) for target in TARGETS] == [1, 1, 1, 1]
    assert six.marker == 'python_version == "3.12"'
    assert "127.0.0.1" not in (tmp_path / "wheels.lock").read_text()

    make_wheel(index.folder, "app", "2.0", requires=["lib"])
    make_wheel(index.folder, "lib", "1.1")
    assert commands.run(*UPDATE).stdout == "Nothing changed.\n"
    assert "moved    app 1.0 -> 2.0" in commands.run(*UPDATE, "--all", "--dry-run").stdout
    assert commands.json(*UPDATE, "lib")["changes"] == [
        {"name": "lib", "old": "1.0", "new": "1.1", "required_by": ["app"]}
    ]
    assert "Did you mean lib?" in commands.run(*UPDATE, "libb", status=1).stderr


def test_it_says_what_holds_a_version_back(commands, index, tmp_path):
    (tmp_path / "wheels.in").write_text("# The engine\nApp==1.0  # known to work\n")
    for version in ("1.0", "2.0"):
        make_wheel(index.folder, "app", version, requires=["lib<2"])
        make_wheel(index.folder, "lib", version)
    by_input = "app 2.0 exists, but the lock has 1.0: wheels.in, line 2 says App==1.0"
    assert by_input in commands.run(*UPDATE).stderr
    assert [finding["message"] for finding in commands.json(*UPDATE, "lib")["findings"]] == [
        by_input,
        "lib 2.0 exists, but the lock has 1.0, to agree with app",
    ]


def test_a_bad_result_leaves_the_lock_alone(commands, index, tmp_path):
    lock = write_lock(tmp_path / "wheels.lock", make_wheel(index.folder, "one", files={"same.py": "1"}))
    before = lock.read_text()
    make_wheel(index.folder, "two", files={"same.py": "2"})
    for wanted, code in (("one\ntwo", "lock-clash"), ("one==7", "lock-unresolvable")):
        (tmp_path / "wheels.in").write_text(wanted)
        assert code in commands.run(*UPDATE, status=1).stderr
        assert lock.read_text() == before


def test_check_reads_only_the_ends_of_wheels(commands, index, tmp_path):
    big = make_wheel(
        index.folder, "big", files={"big.bin": random.Random(0).randbytes(2**23)}, requires=["gone"]
    )
    lock = write_lock(tmp_path / "requirements.txt", big, extra="loose>=1\n")
    findings = commands.json("lock", "check", lock, status=1)["findings"]
    assert [finding["code"] for finding in findings] == ["lock-unpinned", "lock-unhashed", "lock-unmet"]
    assert index.bytes_sent < 2**20


def test_check_works_on_an_index_without_ranges(commands, index, tmp_path):
    index.ranges = False
    lock = write_lock(
        tmp_path / "x.lock", make_wheel(index.folder, "one", tag="py3-none-manylinux2014_x86_64")
    )
    assert "no error for x86_64-3.12" in commands.run("lock", "check", lock, "--target", "x86_64-3.12").stdout

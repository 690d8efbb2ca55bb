from pathlib import Path

import pytest
from packaging.requirements import Requirement

from sparkserve.base.findings import Refusal
from sparkserve.base.paths import project_root
from sparkserve.container.lock_drift import locked_versions
from sparkserve.lock.indexes import is_wheel_of
from sparkserve.lock.lockfile import MAX_LOCK_BYTES, load_lock, parse_lock, render_lock
from sparkserve.lock.targets import TARGETS, running_target

OURS = project_root() / "wheels.lock"
HASH = "ab" * 32
CLEAN = f'# note\nsix==1.17.0 ; python_version == "3.12" \\\n    --hash=sha256:{HASH}\n'


def parse(tmp_path, content):
    path = tmp_path / "some.lock"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_lock(path)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_our_lock_has_exactly_one_wheel_for_each_package(target):
    pins = load_lock(OURS).pins_for(target)
    assert len({pin.name for pin in pins}) == len(pins)
    for pin in pins:
        assert len(pin.hashes) == len(pin.wheel_names)
        assert len(target.fitting(pin.wheel_names)) == 1, pin
    versions = {pin.name: pin.version for pin in pins}
    for line in (project_root() / "wheels.in").read_text().splitlines():
        if line and not line.startswith("#"):
            wanted = Requirement(line)
            assert versions[wanted.name] in wanted.specifier
    assert {"flashinfer-python", "nvidia-cutlass-dsl", "nvidia-nccl-cu13"} <= versions.keys()
    assert "b12x" not in versions


def test_our_lock_is_as_the_writer_leaves_it_and_names_no_host():
    lock, text = load_lock(OURS), OURS.read_text()
    assert render_lock(lock.pins, lock.targets, text.splitlines()[0].removeprefix("# ")) == text
    assert "://" not in text


def test_an_excerpt_of_our_first_lock_still_opens():
    path = Path(__file__).with_name("first_release.lock")
    lock = load_lock(path)
    assert set(lock.targets) == set(TARGETS)
    for target in lock.targets:
        versions = {pin.name: pin.version for pin in lock.pins_for(target)}
        assert (versions["vllm"], versions["orjson"], len(versions)) == ("0.35.0", "3.13.0", 4)
        assert all(len(target.fitting(pin.wheel_names)) == 1 for pin in lock.pins_for(target))
    assert locked_versions(path) == {pin.name: pin.version for pin in lock.pins_for(running_target())}


def test_the_entrypoint_reads_the_same_versions():
    assert locked_versions(OURS) == {
        pin.name: pin.version for pin in load_lock(OURS).pins_for(running_target())
    }


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\\\n", "\\  \n"),
        f"  Six == 1.17.0;python_version=='3.12' --hash 'sha256:{HASH.upper()}'  # via vllm",
        f"--require-hashes\n{CLEAN}    # via vllm\n",
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, saved):
    assert parse(tmp_path, saved) == parse(tmp_path, CLEAN)


def test_every_fault_of_form_is_reported_with_its_line(tmp_path):
    lines = [
        f"ranged>=1 --hash=sha256:{HASH}",
        "bare==1",
        "weak==1 --hash=md5:00",
        f"starred==1.* --hash=sha256:{HASH}",
        "-r other.txt",
        "what is this",
        "private @ https://user:secret@host.invalid/x.whl",
        "--index-url https://user:secret@host.invalid/simple",
        "deep==1 ; " + "(" * 400,
    ]
    findings = parse(tmp_path, "\n".join(lines))[1]
    assert [(finding.code, int(finding.message.split()[-1].rstrip(")"))) for finding in findings] == [
        *[("lock-unpinned", 1), ("lock-unhashed", 2), ("lock-unhashed", 3), ("lock-unpinned", 4)],
        *[("lock-syntax", 5), ("lock-syntax", 6), ("lock-unpinned", 7), ("lock-unhashed", 7)],
        *[("lock-option", 8), ("lock-syntax", 9)],
    ]
    assert "secret" not in str(findings)


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"#" * (MAX_LOCK_BYTES + 1), "file-too-large"),
        (b"PK\x03\x04\xff\xff", "file-not-text"),
        (b"# only a comment", "lock-empty"),
        (b"# targets: riscv\n" + CLEAN.encode(), "lock-syntax"),
    ],
    ids=["large", "binary", "empty", "targets"],
)
def test_unusable_files_are_refused(tmp_path, content, code):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(Refusal, match=code):
        load_lock(tmp_path / "bad")


@pytest.mark.parametrize(
    ("name", "version", "fits"),
    [
        ("a_b-1.0-py3-none-any.whl", "1.0.0", True),
        ("A.B-2024.1.5-py3-none-any.whl", "2024.01.05", True),
        ("a_b-1.0+cu130-py3-none-any.whl", "1.0", True),
        ("a_b-1.0.1-py3-none-any.whl", "1.0", False),
        ("a_b-1.0.tar.gz", "1.0", False),
        ("a_b-1.0-py3-none-../any.whl", "1.0", False),
        ("a_b-1.0-py3-none-any.whl", "1.0-odd-name", False),
    ],
)
def test_wheel_names_match_a_release_as_pip_would(name, version, fits):
    assert is_wheel_of(name, "a-b", version) is fits

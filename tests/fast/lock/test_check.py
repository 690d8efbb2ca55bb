from functools import partial

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.lock.check import allowed_clashes, check_lock
from sparkserve.lock.indexes import PipSettings, Sources
from sparkserve.lock.lockfile import load_lock
from tests.support.wheels import make_wheel, write_lock


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_HOME", str(tmp_path / "home"))
    return partial(make_wheel, tmp_path)


def check(*wheels):
    path = write_lock(wheels[0].with_name("wheels.lock"), *wheels)
    sources = Sources(PipSettings(find_links=(str(path.parent),)))
    return check_lock(load_lock(path), sources, allowed_clashes(path))


def test_a_consistent_lock_passes(wheel):
    requires = ["lib[fast]>=1", "windows-only; os_name == 'nt'", "docs; extra == 'docs'"]
    assert not check(
        wheel("app", requires=requires, files={"shared.py": "same"}),
        wheel("lib", requires=["speed; extra == 'fast'"], files={"shared.py": "same"}),
        wheel("speed", tag="cp38-abi3-manylinux2014_x86_64"),
        wheel("speed", tag="cp38-abi3-manylinux_2_28_aarch64"),
        wheel("flashinfer-python", "0.7.6"),
        wheel("flashinfer-jit-cache", "0.7.6+cu130"),
    )


def test_all_findings_come_together_and_once(wheel):
    findings = check(
        wheel("app", requires=["lib[fast]>=1", "old>=2", "six; python_version >= '3.12'"]),
        wheel("lib", requires=["speed; extra == 'fast'"]),
        wheel("old", metadata="Requires-Python: <3.12\n"),
        wheel("native", tag="py3-none-manylinux2014_x86_64"),
        wheel("flashinfer-python", "0.7.6", files={"b12x/__init__.py": "embedded"}),
        wheel("flashinfer-cubin", "0.6.13"),
        wheel("nvidia-cutlass-dsl", "4.8.0"),
        wheel("nvidia-cutlass-dsl-libs-base", "4.5.2"),
        wheel("b12x", files={"b12x-1.0.data/purelib/b12x/__init__.py": "standalone"}),
    )
    expected = [
        "flashinfer-python==0.7.6, flashinfer-cubin==0.6.13",
        "nvidia-cutlass-dsl==4.8.0, nvidia-cutlass-dsl-libs-base==4.5.2",
        "app==1.0 requires old>=2, and the lock has 1.0",
        "lib==1.0 requires speed, and the lock lacks it",
        "decides: b12x/__init__.py",
        "for aarch64-3.11, aarch64-3.12: native==1.0 has no wheel",
        "for x86_64-3.12, aarch64-3.12: old==1.0 requires Python <3.12",
        "for x86_64-3.12, aarch64-3.12: app==1.0 requires six",
    ]
    assert len(findings) == len(expected)
    for words, finding in zip(expected, findings, strict=True):
        assert words in finding.message


def test_two_versions_of_one_package_are_refused(wheel):
    assert "lock-duplicate" in [finding.code for finding in check(wheel("app", "1"), wheel("app", "2"))]


def test_a_wheel_whose_hash_is_not_locked_does_not_count(wheel):
    wheel("app", tag="py3-none-manylinux2014_aarch64")
    [finding] = check(wheel("app", tag="py3-none-manylinux2014_x86_64"))
    assert finding.code == "lock-no-wheel"


def test_a_file_that_is_no_wheel_is_named(wheel):
    (broken := wheel("app")).write_text("not a zip file")
    [finding] = check(broken)
    assert broken.name in finding.message


def test_a_clash_passes_only_with_a_reason(wheel, tmp_path):
    rivals = wheel("one", files={"stray.py": "1"}), wheel("two", files={"stray.py": "2"})
    listing = 'format = 1\n[[clash]]\npath = "stray.py"\nreason = "{}"\n'
    (tmp_path / "wheels.clashes.toml").write_text(listing.format("Nothing imports it."))
    assert not check(*rivals)
    for bad in (listing.format(" "), "format = 2", "= ="):
        (tmp_path / "wheels.clashes.toml").write_text(bad)
        with pytest.raises(Refusal, match="clashes-syntax"):
            check(*rivals)

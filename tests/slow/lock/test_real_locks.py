"""`lock check` on real wheels, read from the configured index."""

import re
import subprocess
import sys

from sparkserve.base.paths import project_root
from sparkserve.lock.check import allowed_clashes, check_lock
from sparkserve.lock.indexes import sources_for
from sparkserve.lock.lockfile import load_lock, render_lock
from sparkserve.lock.targets import TARGETS
from sparkserve.lock.update import resolve_pins

LOCK = project_root() / "wheels.lock"


def check(path):
    return check_lock(load_lock(path), sources_for(path), allowed_clashes(path))


def resolved(tmp_path, wanted):
    (tmp_path / "wheels.in").write_text(wanted)
    pins = resolve_pins(tmp_path / "wheels.in", load_lock(LOCK), sources_for(LOCK))
    (tmp_path / "wheels.lock").write_text(render_lock(pins, TARGETS, ""))
    return tmp_path / "wheels.lock"


def test_our_lock_passes_and_is_what_its_input_resolves_to():
    assert check(LOCK) == []
    command = [sys.executable, "-m", "sparkserve", "lock", "update", "--dry-run"]
    assert subprocess.check_output(command, text=True) == "Nothing changed.\n"


def test_cutlass_dsl_4_5_2_is_refused(tmp_path):
    findings = check(resolved(tmp_path, "nvidia-cutlass-dsl[cu13]==4.5.2"))
    print(*findings, sep="\n")
    assert {finding.code for finding in findings} == {"lock-clash"}
    rivals = (
        r"libs-base==4.5.2 and nvidia-cutlass-dsl-libs-cu13==4.5.2 install different bytes at \d\d+ paths"
    )
    assert all(re.search(rivals, finding.message) for finding in findings)


def test_b12x_beside_our_flashinfer_is_refused(tmp_path):
    findings = check(resolved(tmp_path, "flashinfer-python==0.7.6.post1\nb12x==1.5.1"))
    print(*findings, sep="\n")
    [clash] = [finding.message for finding in findings if finding.code == "lock-clash"]
    assert "b12x==1.5.1 and flashinfer-python==0.7.6.post1" in clash
    assert "b12x/__init__.py" in clash

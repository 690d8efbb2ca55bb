import subprocess
import sys
from pathlib import Path

from sparkserve.container.lock_drift import read_build_info
from tests.support.wheels import make_wheel, write_lock

ENSURE = "import pathlib, sparkserve.image.venv as n; print(n.ensure_engine_venv(pathlib.Path('x.lock')))"


def ensure(commands, callers=1):
    options = {
        "env": commands.env,
        "cwd": commands.folder,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
    }
    processes = [
        subprocess.Popen([sys.executable, "-c", ENSURE], text=True, **options) for _ in range(callers)
    ]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * callers, errors
    [venv] = set(outputs)
    return Path(venv.strip()), "".join(errors).count("Installing")


def installed(venv):
    return subprocess.check_output(
        [venv / "bin/python", "-c", "import app; print(app.VERSION)"], text=True
    ).strip()


def test_one_venv_for_each_lock_is_made_once(commands, index, tmp_path):
    write_lock(tmp_path / "x.lock", make_wheel(index.folder, "app", "1"))
    first, installs = ensure(commands, callers=2)
    assert (installed(first), installs) == ("1", 1)
    assert read_build_info(first).fingerprint.startswith("native-")

    # As if it had been interrupted
    (first / "sparkserve-stamp.json").unlink()
    next(first.glob("lib/*/site-packages/app.py")).unlink()
    assert ensure(commands) == (first, 1)

    write_lock(tmp_path / "x.lock", make_wheel(index.folder, "app", "2"))
    assert (installed(ensure(commands)[0]), installed(first)) == ("2", "1")

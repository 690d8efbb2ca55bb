"""Run by `venv.sh` in a new venv: list what pip must install, and put the checkout on the venv's path."""

import re
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main(venv: str, *extras: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = project["dependencies"] + [
        name for extra in extras for name in project["optional-dependencies"][extra]
    ]
    Path(venv, "requirements.txt").write_text("\n".join(wanted) + "\n")
    # The lock's versions, so that the host plans with the same libraries as the container.
    pins = re.findall(r"(?m)^[\w.-]+==[^\\\n]+", (ROOT / "wheels.lock").read_text(encoding="utf-8"))
    Path(venv, "constraints.txt").write_text("\n".join(pin.partition("--hash")[0] for pin in pins) + "\n")
    Path(sysconfig.get_path("purelib"), "sparkserve.pth").write_text(
        f"{ROOT / 'entrypoint'}\n{ROOT / 'mods'}\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

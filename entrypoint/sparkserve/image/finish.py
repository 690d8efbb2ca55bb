"""The Dockerfile's last step: make /opt/sparkserve importable, name the build and record its files.

It builds no wheel, which keeps a rebuild to seconds, and uses the standard library only, so any lock will do.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from sparkserve.base.paths import PACKAGE, project_root
from sparkserve.image.fingerprint import fingerprint, project_files
from sparkserve.image.steps import bytecode, inventory

BUILD_INFO_FILE = "sparkserve-stamp.json"
INVENTORY = Path("/opt/inventory")


def write_build_info(venv: Path, name: str, cache_key: str) -> Path:
    """Record which build this environment is, for `container/lock_drift.py` to read."""
    build_info = venv / BUILD_INFO_FILE
    build_info.write_text(json.dumps({"format": 1, "fingerprint": name, "cache_key": cache_key}) + "\n")
    return build_info


def write_mods_metadata(folder: Path) -> list[Path]:
    """Write the mods' package metadata into `folder`.

    With that and `mods/` on its path, vLLM finds their entry points.
    """
    project = tomllib.loads((project_root() / "mods" / "pyproject.toml").read_text(encoding="utf-8"))[
        "project"
    ]
    info = folder / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    metadata, entry_points = info / "METADATA", info / "entry_points.txt"
    metadata.write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    entry_points.write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
            for group, entries in project["entry-points"].items()
        )
    )
    return [metadata, entry_points]


def main(target: str, base_id: str) -> None:
    os.umask(0o022)
    root, site = project_root(), Path(sysconfig.get_path("purelib"))
    name = fingerprint(target, base_id, project_files())

    path_file = site / "sparkserve.pth"
    path_file.write_text(f"{PACKAGE.parent}\n{root / 'mods'}\n")
    command = Path(sys.prefix, "bin", "sparkserve")
    command.write_text(f'#!/bin/sh\nexec {sys.executable} -m sparkserve "$@"\n')
    command.chmod(0o755)
    build_info = write_build_info(Path(sys.prefix), str(name), name.kernels)
    written = [path_file, command, build_info, *write_mods_metadata(site)]

    # The server runs as the calling user, who must read these whatever the checkout's permissions were.
    subprocess.run(["chmod", "-R", "a+rX", str(root)], check=True)
    bytecode.compile_folders([root])
    with (INVENTORY / "project.jsonl").open("w") as output:
        inventory.write([*map(str, written), *inventory.walk(str(root))], output)


# Earlier names.
STAMP_NAME = BUILD_INFO_FILE
write_stamp = write_build_info

if __name__ == "__main__":
    main(*sys.argv[1:])

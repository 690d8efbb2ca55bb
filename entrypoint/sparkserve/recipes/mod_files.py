"""What a run.sh mod is made of: a folder or a zip file with that script at its top."""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

SCRIPT = "run.sh"
MAX_FILES = 10_000
MAX_BYTES = 4 * 10**9


def mod_name(reference: str) -> str:
    return Path(reference).name.removesuffix(".zip")


def files_of(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {".git", "__pycache__"})
        links = [name for name in folders if Path(root, name).is_symlink()]
        yield from (Path(root, name) for name in sorted([*names, *links]))


def why_unusable(path: Path) -> str | None:
    try:
        if path.is_dir():
            if not (path / SCRIPT).is_file():
                return f"has no {SCRIPT}"
            sizes = [
                file.lstat().st_size for file, _ in zip(files_of(path), range(MAX_FILES + 1), strict=False)
            ]
        else:
            with zipfile.ZipFile(path) as archive:
                if SCRIPT not in archive.namelist():
                    return f"has no {SCRIPT} at its top"
                sizes = [member.file_size for member in archive.infolist()]
    except zipfile.BadZipFile:
        return "is not a zip file"
    except OSError as problem:
        return f"cannot be read: {problem.strerror}"
    if len(sizes) > MAX_FILES or sum(sizes) > MAX_BYTES:
        return f"passes the limit of {MAX_FILES:,} files or {MAX_BYTES // 10**9} GB"
    return None

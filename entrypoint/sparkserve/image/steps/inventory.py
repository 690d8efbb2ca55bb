"""List every file under the given folders with its hash, and the system packages. Standard library only.

The build records this list, and `sparkserve image verify` makes it again. The first line is a JSON object;
each further line is `[path, content]`, where content is a sha256, or `-> target` for a link.
"""

import hashlib
import json
import multiprocessing
import os
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

FORMAT = 1


def walk(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir(follow_symlinks=False):
            yield from walk(entry.path)
        else:
            yield entry.path


def describe(path: str) -> str:
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return json.dumps([path, f"-> {os.readlink(path)}"])
    if not stat.S_ISREG(mode):
        return json.dumps([path, "special file"])
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(2**20):
            digest.update(block)
    return json.dumps([path, digest.hexdigest()])


def system_packages() -> dict[str, str]:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${binary:Package} ${Version}\n"]
    rows = map(str.split, subprocess.check_output(query, text=True).splitlines())
    return {row[1]: row[2] for row in rows if row[0] == "installed"}


def write(paths: Iterable[str], output: TextIO) -> None:
    header = {"format": FORMAT, "system_packages": system_packages()}
    print(json.dumps(header, sort_keys=True), file=output, flush=True)
    with multiprocessing.get_context("fork").Pool(min(8, len(os.sched_getaffinity(0)))) as pool:
        for line in pool.imap(describe, paths, chunksize=64):
            print(line, file=output)


if __name__ == "__main__":
    write([path for folder in sys.argv[1:] if os.path.isdir(folder) for path in walk(folder)], sys.stdout)

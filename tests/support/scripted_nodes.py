"""Nodes that are folders. A scripted `ssh` runs each command here, with that node's home and tools."""

import json
import os
import shutil
import sys
from pathlib import Path

from sparkserve.base.entries import Entry
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import read_request

# All that a worker may be asked to have: coreutils, grep, sed, awk, findutils, procps and util-linux.
TOOLS = (
    *(
        "sh",
        "awk",
        "cat",
        "df",
        "dirname",
        "du",
        "find",
        "flock",
        "getconf",
        "grep",
        "head",
        "id",
        "ln",
        "ls",
    ),
    *(
        "mkdir",
        "mv",
        "ps",
        "rm",
        "sed",
        "sha1sum",
        "sha256sum",
        "sort",
        "stat",
        "tail",
        "timeout",
        "uname",
        "wc",
    ),
)

_SSH = """#!/bin/sh
if [ "$1" = -G ]; then echo "hostname $2"; exit; fi
while [ $# -gt 2 ]; do shift; done
node=ROOT/${1#*@}
echo "$2" >> ROOT/ssh.log
if [ ! -d "$node" ] || [ -e "$node/off" ]; then
    echo "ssh: connect to host $1 port 22: No route to host" >&2
    exit 255
fi
if [ -e "$node/delay" ]; then sleep "$(cat "$node/delay")"; fi
echo 'Welcome to a chatty .bashrc'
cd "$node/home"
run() {
    env -i HOME="$PWD" PATH="$node/bin:ROOT/tools" SYSFS_PATH="$node/sys" $(cat "$node/env") sh -c "$1"
}
case $2 in
    "sh -c"*) if [ -e "$node/wire" ]; then
        # A copy's bytes pass through this filter. If it leaves some unread, the connection has broken.
        sh "$node/wire" | run "$2"
        status=$?
        [ "$(wc -c)" = 0 ] || status=255
        exit $status
    fi ;;
esac
run "$2"
"""

_DOCKER = """#!/bin/sh
cd NODE
echo "$*" >> docker.log
case "$1 $2" in
    info*) echo '{"ServerVersion": "28.0.0", "Runtimes": {"nvidia": {}}}' ;;
    "compose version") echo 2.40.1 ;;
    "compose --"*) case $* in *" run --rm "*)
            cat > /dev/null; if cat "verdict-${DOCKER_HOST##*/}" 2> /dev/null; then exit 1; fi; exit 0 ;;
        esac
        cat > "override-${DOCKER_HOST##*/}.yaml"; echo 'scripted nodes run nothing' >&2; exit 1 ;;
    "system dial-stdio") exec PYTHON -I -S ENGINE_API ;;
    "image inspect") cat image.json || { echo '[]'; exit 1; } ;;
    "ps --all") cat containers 2>/dev/null || true ;;
    stop*) echo "$2" ;;
    rm*) rm containers ;;
esac
"""

_NVIDIA_SMI = """#!/bin/sh
case "$*" in *--query-gpu=*) echo 'NVIDIA GB10, 580.126.09, 12.1, [N/A], [N/A]' ;; esac
"""


def link_tools(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).symlink_to(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"))


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


class ScriptedNodes:
    """The first spark is this machine, as `localhost`. The others are `w1`, `w2` and so on."""

    def __init__(self, root, sparks):
        self.root = Path(root)
        self.names = ["localhost", *(f"w{rank}" for rank in range(1, len(sparks)))]
        link_tools(self.root / "tools", TOOLS)
        api = Path(__file__).with_name("scripted_docker_api.py")
        docker = _DOCKER.replace("PYTHON", sys.executable).replace("ENGINE_API", str(api))
        for name, spark in zip(self.names, sparks, strict=True):
            folder = self.root / name
            (folder / "home").mkdir(parents=True)
            (folder / "env").touch()
            spark.write(folder)
            write_program(folder / "bin" / "docker", docker.replace("NODE", str(folder)))
            write_program(folder / "bin" / "nvidia-smi", _NVIDIA_SMI)
        head = self.root / "localhost"
        write_program(head / "bin" / "ssh", _SSH.replace("ROOT", str(self.root)))
        self.env = {
            "PATH": f"{head / 'bin'}:{os.environ['PATH']}",
            "SYSFS_PATH": str(head / "sys"),
            "HF_HOME": str(head / "home" / "hf"),
            "SPARKSERVE_HOME": str(head / "home" / "sparkserve"),
            "SPARKSERVE_STATE": str(head / "home" / "state"),
        }
        """For the head's process."""

    def __getitem__(self, rank):
        return self.root / self.names[rank]

    def give_image(self, rank, image_id, **details):
        (self[rank] / "image.json").write_text(json.dumps([{"Id": image_id, **details}]))

    def plan(self, recipe, after=(), **settings):
        """A request and its launch. `recipe` is a name, or the lines that follow `format: 1`."""
        if "\n" in recipe:
            (self.root / "mine.yaml").write_text(f"format: 1\ndescription: A test\n{recipe}")
            recipe = str(self.root / "mine.yaml")
        settings = {"CLUSTER_NODES": ",".join(self.names), **settings}
        overrides = [Entry(name, str(value), "-e") for name, value in settings.items()]
        inherited = {"CUTE_DSL_ARCH": "sm_121a", "HF_HOME": self.env["HF_HOME"]}
        request = read_request(recipe, inherited, folder=self.root, overrides=overrides, passthrough=after)
        return request, make_plan(request).accepted()

"""Nodes with their own addresses, accounts, keys and sshd, on a Docker network without a way out.

A node is the network namespace of an idle container. Its sshd, and on the head the `sparkserve` command, run
in that namespace. The nodes share this machine's Docker engine unless given their own, so one more Compose
file turns a rank's "host network" into its node's.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.images import docker
from tests.support.scripted_nodes import TOOLS, link_tools, write_program
from tests.support.serving import Cli
from tests.support.sparks import SPARK_PORTS, Nic, write_sysfs
from tests.support.supervised import eventually

SSHD = "/usr/sbin/sshd"
WORKER_UID = 4242

_SSHD_CONFIG = """
HostKey {folder}/host_key
AuthorizedKeysFile {root}/key.pub
PidFile none
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
StrictModes no
PermitUserRC no
AllowUsers worker
SetEnv PATH={root}/tools SYSFS_PATH={folder}/sys DOCKER_HOST={engine}
"""

_SSH_CONFIG = """
User worker
IdentityFile {root}/key
IdentitiesOnly yes
IdentityAgent none
StrictHostKeyChecking yes
UserKnownHostsFile {root}/known_hosts
GlobalKnownHostsFile /dev/null
"""

_DOCKER = """#!/bin/bash
words=()
for word in "$@"; do
    if [ "$1 $word" = "compose up" ]; then
        case ${{DOCKER_HOST-}} in ssh://*) node=${{DOCKER_HOST#ssh://}} ;; *) node=head ;; esac
        words+=("--file={root}/$node.yaml")
    fi
    words+=("$word")
done
exec {docker} "${{words[@]}}"
"""


def _run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _new_key(path):
    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)


class RealNode:
    def __init__(self, rig, name):
        self.rig, self.name, self.folder = rig, name, rig.root / name
        self.home = self.folder / "home"
        self.home.mkdir(parents=True)
        self.state = self.home / ".cache" / "sparkserve-state"
        self.engine = rig.engine
        holder = docker(
            "run", "-d", "--init", f"--network={rig.network}", rig.base_image, "sleep", "infinity"
        )
        rig.cleanup.callback(docker, "rm", "--force", holder)
        facts = "{{.State.Pid}} {{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
        self.pid, self.address = docker("inspect", "--format", facts, holder).split()
        self.inside = ["nsenter", f"--target={self.pid}", "--net"]
        override = f"services: {{demo: {{network_mode: 'container:{holder}'}}}}"
        (rig.root / f"{'head' if name == 'head' else self.address}.yaml").write_text(override)

    def run(self, *words):
        return _run(*self.inside, *words)

    def await_link(self, name, *, ipv6):
        """The kernel notices a carrier, and makes the link-local address, up to a second late."""
        signs = ("state UP", "inet6 fe80:") if ipv6 else ("state UP",)
        eventually(
            lambda: all(sign in self.run("ip", "address", "show", name, "-tentative") for sign in signs)
        )

    def _daemon(self, name, setup, *words):
        """In the node's network, with mounts and a host name of its own."""
        script = f'set -e; hostname {self.name}; {setup}; exec "$@"'
        command = [*self.inside, "unshare", "--mount", "--uts", "sh", "-c", script, "-", *map(str, words)]
        log = self.folder / f"{name}.log"
        with log.open("ab") as output:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self.rig.cleanup.callback(process.wait, 60)
        self.rig.cleanup.callback(process.terminate)
        return log

    def start_engine(self):
        """An empty Docker engine with its own containerd. It holds images and is never asked to run one."""
        self.engine = f"unix://{self.folder}/docker.sock"
        (self.folder / "daemon.json").write_text("{}")
        log = self._daemon(
            "dockerd",
            "mount -t tmpfs tmpfs /run",
            *(shutil.which("dockerd", path=f"{os.environ['PATH']}:/usr/sbin"), f"--host={self.engine}"),
            *(f"--data-root={self.folder}/docker", f"--config-file={self.folder}/daemon.json"),
            *("--storage-driver=vfs", "--bridge=none", "--iptables=false", "--ip-forward=false"),
            f"--group={self.rig.docker_group}",
        )
        eventually(lambda: "API listen on" in log.read_text(), 180, log.read_text)

    def docker(self, *words):
        return docker(f"--host={self.engine}", *words)

    def start_sshd(self):
        """With one account, `worker`, that exists only in its eyes, and has no Python, rsync or Compose."""
        folder, root = self.folder, self.rig.root
        _new_key(folder / "host_key")
        (folder / "sshd_config").write_text(_SSHD_CONFIG.format(folder=folder, root=root, engine=self.engine))
        account = f"worker:*:{WORKER_UID}:{self.rig.docker_group}::{self.home}:/bin/sh\n"
        (folder / "passwd").write_text(account + Path("/etc/passwd").read_text())
        os.chown(self.home, WORKER_UID, self.rig.docker_group)
        setup = f"mkdir -p /run/sshd; mount --bind {folder}/passwd /etc/passwd"
        log = self._daemon("sshd", setup, SSHD, "-D", "-e", "-f", folder / "sshd_config")
        eventually(lambda: "Server listening" in log.read_text(), 60, log.read_text)

    def trust(self, name=None):
        with (self.rig.root / "known_hosts").open("a") as file:
            file.write(f"{name or self.address} {(self.folder / 'host_key.pub').read_text()}")

    def containers(self):
        state = self.rig.cli.state if self.name == "head" else self.state
        return self.docker("ps", "--all", "--quiet", f"--filter=volume={state}").split()

    @contextmanager
    def unplugged(self):
        self.run("ip", "link", "set", "eth0", "down")
        try:
            yield
        finally:
            self.run("ip", "link", "set", "eth0", "up")


class Rig:
    def __init__(self, base_image, cleanup):
        self.base_image, self.cleanup = base_image, cleanup
        # Short enough for a socket's path, and open to the workers' account.
        self.root = root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nodes-")))
        root.chmod(0o755)
        self.engine = docker("context", "inspect", "--format={{.Endpoints.docker.Host}}")
        self.docker_group = os.stat(self.engine.removeprefix("unix://")).st_gid
        self.network = f"sparkserve-test-{uuid.uuid4().hex[:8]}"
        docker("network", "create", "--internal", self.network)
        cleanup.callback(docker, "network", "rm", self.network)
        _new_key(root / "key")
        (root / "known_hosts").touch()
        (root / "ssh_config").write_text(_SSH_CONFIG.format(root=root))
        link_tools(root / "tools", (*TOOLS, "docker", "ip", "ping"))
        write_program(
            root / "bin" / "ssh", f'#!/bin/sh\nexec {shutil.which("ssh")} -F {root}/ssh_config "$@"\n'
        )
        write_program(root / "bin" / "docker", _DOCKER.format(root=root, docker=shutil.which("docker")))
        self.head = RealNode(self, "head")
        self.cli = Cli(
            self.head.home,
            (*self.head.inside, sys.executable, "-P", "-m", "sparkserve"),
            PATH=f"{root / 'bin'}:{os.environ['PATH']}:/usr/sbin",
            SYSFS_PATH=self.head.folder / "sys",
            HF_HUB_OFFLINE=1,
        )

    def worker(self, name, *, own_engine=False, trusted=True):
        node = RealNode(self, name)
        if own_engine:
            node.start_engine()
        node.start_sshd()
        if trusted:
            node.trust()
        return node

    def python(self, code):
        """Run it on the head."""
        command = [*self.head.inside, sys.executable, "-P", "-c", code]
        return subprocess.run(command, env=self.cli.env, capture_output=True, text=True)

    def cable(self, one, one_port, other, other_port, subnet, *, ipv6=True):
        """Two veth pairs, each end with a written RDMA device. Returns the first pair's addresses."""
        for twin, names in enumerate(zip(SPARK_PORTS[one_port], SPARK_PORTS[other_port], strict=True)):
            ends = [
                ("name", name, "netns", node.pid) for node, (_, name) in zip((one, other), names, strict=True)
            ]
            one.run("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
            for number, (node, (device, name)) in enumerate(zip((one, other), names, strict=True), 1):
                address, conf = f"198.18.{2 * subnet + twin}.{number}/24", f"/proc/sys/net/ipv6/conf/{name}"
                script = f"echo 0 > {conf}/accept_dad; echo {int(not ipv6)} > {conf}/disable_ipv6; "
                node.run("sh", "-ec", f"{script} ip address add {address} dev {name}; ip link set {name} up")
                write_sysfs(node.folder / "sys", [Nic(name, device, address, up=True)])
            for node, (_, name) in zip((one, other), names, strict=True):
                node.await_link(name, ipv6=ipv6)
        return f"198.18.{2 * subnet}.1", f"198.18.{2 * subnet}.2"


@contextmanager
def rig_of_nodes(base_image):
    if os.geteuid() != 0:
        pytest.skip("entering a container's network namespace needs root")
    if reason := os.environ.get("SPARKSERVE_TEST_SKIP_NODES"):
        pytest.skip(reason)
    with ExitStack() as cleanup:
        yield Rig(base_image, cleanup)

import hmac
from base64 import b64encode
from ipaddress import IPv4Interface

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.host.cluster.discovery import Neighbour, ipv4_neighbours, parse_neighbours
from sparkserve.host.cluster.links import Interface
from sparkserve.settings.envedit import EnvFile


def test_neighbours_come_from_the_table_and_the_answers_of_the_rdma_links_only():
    table = """127.100.0.2 dev fast0 lladdr 02:00:00:00:02:01 STALE
127.100.0.7 dev fast0 FAILED
fe80::2 dev fast0 lladdr 02:00:00:00:02:01 DELAY
fe80::9 dev lan0 lladdr 02:00:00:00:09:01 router REACHABLE"""
    answers = "64 bytes from fe80::3%fast1: icmp_seq=1 ttl=64 time=0.3 ms"
    assert list(parse_neighbours({"table": table, "answers": answers}, ["fast0", "fast1"])) == [
        Neighbour("fast0", "fe80::2", "127.100.0.2"),
        Neighbour("fast1", "fe80::3", None),
    ]


def test_without_ipv6_the_neighbours_are_those_already_known_in_the_links_subnet():
    link = Interface("fast0", True, 9000, None, False, (IPv4Interface("127.100.0.1/24"),), link_local=())
    table = """127.100.0.2 dev fast0 lladdr 02:00:00:00:02:01 STALE
127.100.0.7 dev fast0 FAILED
127.50.0.9 dev lan0 lladdr 02:00:00:00:09:01 REACHABLE"""
    salt = bytes(range(20))
    hashed = b"|1|%s|%s" % (b64encode(salt), b64encode(hmac.digest(salt, b"127.100.0.4", "sha1")))
    known = ["spark3,127.100.0.3", hashed.decode(), "127.100.0.1", "127.50.0.8", "|1|damaged"]
    found = ipv4_neighbours(link, table, known)
    assert [each.address for each in found] == ["127.100.0.2", "127.100.0.3", "127.100.0.4"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("A=1", "A=1\nN=a,b\n"),
        ("# N=old\r\nA='é'\r\n", "# N=old\r\nA='é'\r\nN=a,b\r\n"),
        ("\n\nexport N = 'x, y'  # mine\r\nA=1", "\n\nexport N =a,b  # mine\r\nA=1"),
        ("A='one\nN=two'\nN=x, y\nnot a line\nN=", "A='one\nN=two'\nN=a,b\nnot a line\nN=a,b"),
    ],
)
def test_only_one_key_of_the_env_file_changes(tmp_path, encoding, before, after):
    (real := tmp_path / "real").write_bytes(before.encode(encoding))
    real.chmod(0o640)
    (tmp_path / ".env").symlink_to(real)
    EnvFile(tmp_path / ".env").write("N", "a,b")
    assert real.read_bytes() == after.encode(encoding)
    assert real.stat().st_mode & 0o777 == 0o640


def test_a_new_env_file_is_private_and_a_binary_one_is_refused(tmp_path):
    EnvFile(path := tmp_path / ".env").write("N", "a,b")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("N=a,b\n", 0o600)
    path.write_bytes(b"\xff\x00")
    with pytest.raises(Refusal, match="not UTF-8"):
        EnvFile(path)

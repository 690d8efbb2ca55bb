"""A Hugging Face cache that a root container's login has closed."""

import os

import pytest

from tests.support.serving import Cli

UNPRIVILEGED = ("setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all")


@pytest.mark.parametrize(
    "words", [("check", "demo"), ("download", "demo"), ("run", "demo", "--native"), ("fit", "org/model")]
)
def test_each_command_names_the_chown_that_opens_it(tmp_path, words):
    (home := tmp_path / "huggingface").mkdir(mode=0)
    cli = Cli(tmp_path, HF_HOME=home, HF_HUB_CACHE=home / "hub", HF_HUB_OFFLINE=1)
    cli.command = (*(() if os.getuid() else UNPRIVILEGED), *cli.command)
    try:
        done = cli.run(*words, status=1)
    finally:
        home.chmod(0o700)
    said = done.stdout + done.stderr
    assert "[cache-not-writable]" in said and f'" {home}`' in said, said

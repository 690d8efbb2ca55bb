"""Network faults during the entrypoint's download, with the real policy and the real deadlines."""

from tests.support.checkpoints import FIRST
from tests.support.outages import KEPT, first_download


def test_a_download_survives_two_minutes_without_the_hub(tmp_path):
    with first_download(tmp_path, stall_at={FIRST: KEPT}) as download:
        download.lose_the_hub_in_mid_file(seconds=120)
        download.ends_in_a_server()
        said = download.log.read_text()
        assert "Trying again in 30 s" in said and "Starting over" not in said
        assert [start for name, start in download.hub.downloads if name == FIRST] == [0, KEPT]


def test_a_download_survives_a_hub_that_stalls_on_the_listing(tmp_path):
    """Even where the shell asks other tools to wait for ever."""
    with first_download(tmp_path, silences={"tree": 1}, HF_HUB_ETAG_TIMEOUT=10**9) as download:
        download.ends_in_a_server()
        assert "ReadTimeout" in download.log.read_text() and download.hub.silences == {"tree": 0}

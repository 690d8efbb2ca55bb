"""Network faults during the entrypoint's download. `tests/slow` has them with the real policy's times."""

from tests.support.checkpoints import FIRST
from tests.support.outages import KEPT, first_download

SHORT_POLICY = "from sparkserve.weights import retry; retry.POLICY = retry.Retry(total=2)"


def test_the_container_starts_over_after_an_outage_that_outlasts_the_policy(tmp_path):
    faults = {"stall_at": {FIRST: KEPT}, "silences": {"tree": 1}}
    with first_download(
        tmp_path, **faults, code=SHORT_POLICY, HF_HUB_ETAG_TIMEOUT=1, RESTART_DELAY=0
    ) as download:
        download.lose_the_hub_in_mid_file(until=lambda: "Starting over" in download.log.read_text())
        download.ends_in_a_server()
        assert (FIRST, KEPT) in download.hub.downloads and download.hub.silences == {"tree": 0}

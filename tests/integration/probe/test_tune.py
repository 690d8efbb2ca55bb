"""`tune` with the real launcher and supervisor, on a scripted engine."""

from tests.support.tuning import tunable


def test_a_killed_tuning_resumes_and_puts_the_first_server_back(tmp_path):
    with tunable(tmp_path) as rig:
        rig.run("-eMAX_NUM_SEQS=5")
        [history] = rig.home.glob("launches/*/*.json")
        words = rig.tuning("3,8,5,0")
        with rig.held_at(8, words) as process:
            process.kill()
        assert rig.boots == [5, 3, 8]

        document = rig.cli.json(*words, "--keep", "--plot=trials.svg")
        assert rig.boots == [5, 3, 8, 5] and rig.state.healthy
    assert sorted(each["values"]["MAX_NUM_SEQS"] for each in document["ranked"]) == ["5", "8"]
    assert [each["values"]["MAX_NUM_SEQS"] for each in document["unranked"]] == ["3", "0"]
    assert {each["loss_per_token"] for each in document["ranked"]} == {0.5}
    kept = (tmp_path / "config/settings/mine.env").read_text()
    assert kept == f"MAX_NUM_SEQS={document['winner']['MAX_NUM_SEQS']}\n"
    assert "not ranked: MAX_NUM_SEQS=3" in (tmp_path / "trials.svg").read_text()
    assert "SPARKSERVE_TRIAL" not in history.read_text()

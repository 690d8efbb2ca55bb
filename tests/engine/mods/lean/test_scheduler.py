"""The scheduler's part in cutting drafts, before a stand-in for vLLM's own. The GPU tier has the real one."""

from types import SimpleNamespace

import pytest

from sparkserve_mods.lean.scheduler import AdaptiveDrafts


class Request:
    pass


class Stock:
    def __init__(self, model_type="deepseek_v4", ranks=1, by_batch_size=False):
        speculation = SimpleNamespace(
            use_dspark=lambda: True,
            uses_dynamic_speculative_decoding=lambda: by_batch_size,
            enable_adaptive_verification=False,
        )
        self.vllm_config = SimpleNamespace(
            speculative_config=speculation,
            model_config=SimpleNamespace(hf_config=SimpleNamespace(model_type=model_type)),
            parallel_config=SimpleNamespace(data_parallel_size=ranks),
        )
        self.requests = {"prose": Request(), "code": Request()}

    def _update_after_schedule(self, step):
        self.length = step.num_spec_tokens_to_schedule

    def update_from_output(self, step, output):
        return "the outputs"


class Scheduler(AdaptiveDrafts, Stock):
    def run(self, name, accepted, steps=40):
        """Gives the last length."""
        for _ in range(steps):
            step = SimpleNamespace(num_scheduled_tokens={name: 6}, num_spec_tokens_to_schedule=5)
            self._update_after_schedule(step)
            step.scheduled_spec_decode_tokens = {name: [-1] * self.length}
            tokens = [7] * (1 + min(accepted, self.length))
            output = SimpleNamespace(req_ids=[name, "aborted"], sampled_token_ids=[tokens, [7]])
            assert self.update_from_output(step, output) == "the outputs"
        return self.length


def test_each_request_has_its_own_length_and_leaves_nothing_behind():
    scheduler = Scheduler()
    assert [scheduler.run("prose", 0), scheduler.run("code", 5), scheduler.run("prose", 0, 1)] == [1, 5, 1]
    scheduler.requests.clear()
    assert not scheduler._acceptance


@pytest.mark.parametrize("other", [{"model_type": "qwen3"}, {"ranks": 2}, {"by_batch_size": True}])
def test_other_engines_keep_their_drafts_whole(other):
    assert Scheduler(**other).run("prose", 0) == 5

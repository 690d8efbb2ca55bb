import random

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.gateway.room import Tenant, to_stop


def tenant(name, size, last_used=0, **more):
    return Tenant(name, size, **{"may_be_stopped": True, "last_used": last_used, **more})


@pytest.mark.parametrize(
    ("need", "tenants", "free", "stopped"),
    [
        (40, [tenant("a", 30), tenant("b", 30)], 100, []),
        (50, [tenant("new", 30, 9), tenant("old", 30, 1)], 100, ["old"]),
        (50, [tenant("idle", 30, 9), tenant("busy", 30, 1, busy=True)], 100, ["idle"]),
        (50, [tenant("a", 30, 1, busy=True), tenant("b", 30, 9, busy=True, draining=True)], 100, ["b"]),
        (90, [tenant("small", 5, 1), tenant("large", 90, 9)], 100, ["large"]),
        (40, [tenant("a", 30, 1), tenant("b", 30, 2)], 20, ["a"]),  # another program holds memory
        (120, [tenant("a", 30)], 100, ["a"]),  # alone, its supervisor decides
        (None, [tenant("a", 5), tenant("kept", 5, may_be_stopped=False)], 100, ["a"]),
        (10, [tenant("unknown", None, 9), tenant("a", 5, 1)], 100, ["unknown"]),
    ],
)
def test_who_must_go(need, tenants, free, stopped):
    assert to_stop("wanted", need, tenants, 100, free) == stopped


def test_nothing_is_stopped_for_a_model_that_cannot_fit_anyway():
    with pytest.raises(Refusal, match="may not stop kept"):
        to_stop("wanted", 60, [tenant("a", 30), tenant("kept", 50, may_be_stopped=False)], 100, 100)


def test_what_stays_fits_and_none_goes_needlessly():
    choose = random.Random(3)
    for _ in range(300):
        tenants = [
            tenant(str(n), choose.randint(1, 40), choose.random(), busy=choose.random() < 0.3)
            for n in range(4)
        ]
        need = choose.randint(1, 100)
        stopped = to_stop("wanted", need, tenants, 100, 1000)
        left = 100 - need - sum(each.size for each in tenants if each.name not in stopped)
        assert left >= 0 and all(each.size > left for each in tenants if each.name in stopped)

"""vLLM sends its configuration, which holds the checkpoint's format, to the processes that it spawns."""

import pickle

import pytest

from sparkserve_mods.deepseek_v4.layout import RELEASED
from tests.support.deepseek_headers import LAYOUTS


@pytest.mark.parametrize("form", [RELEASED, *(layout.FORMAT for layout in LAYOUTS.values())])
def test_every_format_can_be_pickled(form):
    assert pickle.loads(pickle.dumps(form)) == form

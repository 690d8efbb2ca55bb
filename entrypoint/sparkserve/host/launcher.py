"""Start a launch on this machine alone, for a program that has no request at hand."""

from sparkserve.base import console
from sparkserve.host import checks, fetch, waiting
from sparkserve.host.start import start_launch
from sparkserve.plan.launch import Launch


def start(launch: Launch, *, want_native: bool, say: console.Say) -> waiting.Started:
    """Take a launch of one node through the steps of `start_launch`."""
    return start_launch(launch, None, want_native=want_native, say=say)[1]


# Earlier names.
Say = console.Say
check_host = checks.check_host
needs_of = checks.needs_of
download = fetch.download
image_for = fetch.image_for
look_at_image = fetch.look_at_image
prepare_engine = fetch.prepare_engine
last_words = waiting.last_words

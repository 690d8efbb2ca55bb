"""What a scheduler can do to a packed cache. Each scenario returns its steps' errors."""

import torch

from sparkserve_mods.packed_kv.formats import PAGE
from sparkserve_mods.packed_kv.rehearsal import Request


def _reject(rehearsal, request, count):
    """The last tokens were wrong drafts, and others take their place."""
    request.computed -= count
    request.tokens[request.computed :] = rehearsal.tokens(len(request.tokens) - request.computed)


def _sealed_at_once(rehearsal, request):
    """Whether the request's complete pages have the bytes that one prefill of its final tokens gives."""
    count = request.computed // PAGE
    twin = Request(3, request.tokens)
    rehearsal.forward(*rehearsal.step({twin: count * PAGE}))
    return count > 0 and torch.equal(rehearsal.cache[request.pages[:count]], rehearsal.cache[twin.pages])


def rejected_drafts(rehearsal):
    """The tile's last token is written three times, twice as a wrong draft."""
    request = Request(0, rehearsal.tokens(PAGE + 8))
    errors = [rehearsal.run({request: PAGE - 3})]
    for rejected in (3, 3, 0):
        errors.append(rehearsal.run({request: 4}))
        _reject(rehearsal, request, rejected)
    assert _sealed_at_once(rehearsal, request)
    return errors


def shared_prefix(rehearsal):
    """One request takes a page in the step that fills it, and one takes a page that accepted drafts ended."""
    first = Request(0, rehearsal.tokens(2 * PAGE + 2))
    rehearsal.run({first: 5})
    second = Request(1, torch.cat([first.tokens[:PAGE], rehearsal.tokens(3)]), first.pages[:1], PAGE)
    errors = [rehearsal.run({second: 3, first: 2 * PAGE - 7}), rehearsal.run({first: 4})]
    third = Request(0, torch.cat([first.tokens[: 2 * PAGE], rehearsal.tokens(2)]), first.pages[:2], 2 * PAGE)
    return [*errors, rehearsal.run({third: 2})]


def preemption(rehearsal):
    """A request loses its seat and its open page to another, and resumes in a seat that a third has used."""
    victim, other, third = (Request(seat, rehearsal.tokens(2 * PAGE + 1)) for seat in (0, 0, 1))
    errors = [rehearsal.run({victim: PAGE + 9, third: 20})]
    other.pages, victim.computed, victim.seat = [victim.pages.pop()], PAGE, 1
    errors += [rehearsal.run({other: 7, victim: 10}), rehearsal.run({victim: PAGE - 9, other: 1}, padding=2)]
    assert _sealed_at_once(rehearsal, victim)
    return errors


def long_step_into_an_open_tile(rehearsal):
    """The step's last tokens fall on the part of the tail that its first ones read."""
    request = Request(2, rehearsal.tokens(2 * PAGE + 31))
    return [rehearsal.run({request: count}) for count in (20, 2 * PAGE + 10, 1)]


SCENARIOS = (rejected_drafts, shared_prefix, preemption, long_step_into_an_open_tile)

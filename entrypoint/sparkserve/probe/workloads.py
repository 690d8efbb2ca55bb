"""Prompt text of any length, made from a seed.

Speculative decoding depends on what the model writes, so each workload ends by asking for its kind of text.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random


def _list(items: str) -> list[str]:
    return items.split(", ")


_PEOPLE = _list(
    "the harbour master, a young surveyor, the miller's daughter, an old ferryman, the schoolteacher, "
    "a travelling doctor, the innkeeper, her eldest brother, the village council, a tired shepherd, "
    "the new librarian, a cautious merchant, the night watchman, two fishermen, the gardener, a painter"
)
_DEEDS = _list(
    "repaired, described, forgot, inspected, borrowed, sketched, measured, sold, hid, carried, admired, "
    "argued about, searched for, paid for, wrote about, gave away, stumbled upon, asked after"
)
_THINGS = _list(
    "a wooden boat, the broken clock, several maps, the winter stores, a bundle of letters, the stone wall, "
    "an iron lantern, the market accounts, a basket of apples, the northern gate, some woollen blankets, "
    "a copper kettle, the church bell, an unfinished portrait, the water wheel, a box of seeds"
)
_PLACES = _list(
    "beside the river, behind the bakery, on the coast road, in the upper valley, near the old quarry, "
    "under the bridge, at the edge of the forest, across the square, in a narrow lane, beyond the orchard"
)
_TIMES = _list(
    "Before dawn, Late that autumn, After the storm, Years later, On market day, During the long drought, "
    "The next morning, Towards evening, When the snow melted, Once the guests had left, Without warning"
)
_ENDINGS = _list(
    "although nobody had asked, because the roads were closed, while the others slept, as was the custom, "
    "and the news spread quickly, but little came of it, so the journey had to wait, to everyone's surprise"
)
_TOPICS = _list(
    "how rivers shape towns, the history of bread, why people keep diaries, life in a lighthouse, "
    "the first railways, how maps changed trade, a year on a farm, the craft of shipbuilding"
)
_NOUNS = _list(
    "order, user, record, packet, session, invoice, node, frame, token, event, batch, route, sample, job"
)
_FIELDS = _list("size, weight, price, age, count, score, offset, priority, length, level, total, rank")
_VERBS = _list("filter, merge, load, update, collect, check, scale, group, find, split, index, count")
_PROGRAMS = _list(
    "an LRU cache, a JSON parser, a task scheduler, a B-tree, a rate limiter, a matrix class, "
    "a graph library, a command-line to-do list"
)
_BODIES = (
    "    return [{n} for {n} in {n}s if {n}.{f} > limit]",
    "    total = 0\n    for {n} in {n}s:\n        total += {n}.{f} * {k}\n    return min(total, limit)",
    '    if not {n}s:\n        raise ValueError("no {n}s")\n    return max({n}.{f} for {n} in {n}s) - {k}',
    "    seen = {{}}\n    for {n} in {n}s[:limit]:\n        seen[{n}.{f}] = {n}.{g}\n    return seen",
    "    {n}s.sort(key=lambda {n}: ({n}.{f}, -{n}.{g}))\n    return {n}s[{k}:limit]",
    "    while len({n}s) > limit:\n        log.debug({n}s.pop().{g})\n    return len({n}s) % {k}",
)
_WORDS = sorted({word for phrase in _PEOPLE + _DEEDS + _THINGS + _PLACES + _NOUNS for word in phrase.split()})


def _sentence(rng: Random) -> str:
    when, who, did, what, where, why = map(rng.choice, (_TIMES, _PEOPLE, _DEEDS, _THINGS, _PLACES, _ENDINGS))
    shapes = (
        f"{when}, {who} {did} {what} {where}.",
        f"{who.capitalize()} {did} {what}, {why}.",
        f"{when}, {who} {did} {what}, {why}.",
        f"It was {where} that {who} {did} {what}.",
    )
    return rng.choice(shapes) + ("\n\n" if rng.random() < 0.15 else " ")


def _function(rng: Random) -> str:
    noun, (first, second) = rng.choice(_NOUNS), rng.sample(_FIELDS, 2)
    body = rng.choice(_BODIES).format(n=noun, f=first, g=second, k=rng.randrange(2, 99))
    return f"def {rng.choice(_VERBS)}_{noun}s_by_{first}({noun}s, limit={rng.randrange(500)}):\n{body}\n\n"


@dataclass(frozen=True)
class _Workload:
    piece: Callable[[Random], str]
    request: Callable[[Random], str]


_WORKLOADS = {
    "prose": _Workload(_sentence, lambda rng: f"Now write a very long essay on {rng.choice(_TOPICS)}."),
    "code": _Workload(_function, lambda rng: f"Now write {rng.choice(_PROGRAMS)} in Python. Code only."),
    "random": _Workload(lambda rng: rng.choice(_WORDS) + " ", lambda _: "Go on with many more random words."),
}
WORKLOADS = tuple(_WORKLOADS)


def filler(workload: str, seed: str, characters: int) -> str:
    """Return filler text of at most that many characters, ending on a whole word.

    A longer text begins with the shorter one.
    """
    rng, piece = Random(seed), _WORKLOADS[workload].piece
    pieces, size = [], 0
    while size <= characters:
        pieces.append(piece(rng))
        size += len(pieces[-1])
    return "".join(pieces)[: max(characters, 0) + 1].rpartition(" ")[0]


def nonce() -> str:
    """Return a random text.

    It is never seeded: a second benchmark must not find the first one's prompts in the cache.
    """
    return secrets.token_hex(4)


@dataclass(frozen=True)
class Prompt:
    workload: str
    seed: str
    context: str = ""
    opening: str = field(default_factory=nonce)

    def text(self, characters: int) -> str:
        request = _WORKLOADS[self.workload].request(Random(self.seed))
        return f"{self.context}{self.opening} {filler(self.workload, self.seed, characters)}\n\n{request}"

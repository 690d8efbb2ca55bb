"""Prompts of a wanted size, by the server's own count."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sparkserve.probe.client import Client
from sparkserve.probe.workloads import Prompt

Count = Callable[[str], Awaitable[int]]
_USUAL_CHARACTERS_PER_TOKEN = 4.0


@dataclass
class Sizer:
    """Fits each prompt with `/tokenize` where there is one, and otherwise goes by earlier `usage`."""

    client: Client
    exact: bool
    bare_tokens: int
    """A prompt without filler: the chat template, the opening and the request."""
    characters_per_token: float = _USUAL_CHARACTERS_PER_TOKEN

    @classmethod
    async def calibrate(cls, client: Client, workload: str, count_by_usage: Count) -> "Sizer":
        bare = Prompt(workload, "bare").text(0)
        counted = await client.tokenize(bare)
        sizer = cls(client, counted is not None, await count_by_usage(bare) if counted is None else counted)
        if not sizer.exact:
            characters = min(2000, client.context_tokens or 2000)
            sizer.learn(characters, await count_by_usage(Prompt(workload, "sample").text(characters)))
        return sizer

    def learn(self, characters: int, tokens: int) -> None:
        """Note that a prompt with that much filler came to that many tokens."""
        filler_tokens = tokens - self.bare_tokens
        # Too small a sample, or a server that cuts long prompts, would mislead.
        if filler_tokens >= 50 and 0.5 <= characters / filler_tokens <= 12:
            self.characters_per_token = characters / filler_tokens

    async def fit(
        self, text: Callable[[int], str], tokens: int, ceiling: int | None = None, given: int = 0
    ) -> int:
        """How many characters of filler bring `text` to `tokens`, staying under `ceiling` if there is one.

        `text` starts with `given` characters of filler already.
        """
        if ceiling is not None and not self.exact:
            tokens = min(tokens, int(ceiling * 0.97) - 8)
        characters = max(0, round((tokens - self.bare_tokens) * self.characters_per_token) - given)
        tried: dict[int, int] = {}
        while self.exact and characters not in tried and len(tried) < 8:
            counted = await self.client.tokenize(text(characters))
            if counted is None:
                break
            tried[characters] = counted
            if 0 <= tokens - counted <= tokens // 1000:
                break
            self.learn(given + characters, counted)
            characters = max(0, characters + round((tokens - counted) * self.characters_per_token))
        if not tried:
            return characters
        return min(tried, key=lambda size: (tried[size] > tokens, abs(tried[size] - tokens)))

"""The routes at which a model may run: the supervisor's proof of life, and the launcher's example."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

COMPLETIONS = "/v1/completions"


@dataclass(frozen=True)
class Route:
    body: Mapping[str, Any]
    """The smallest request, less the model's name."""
    answer_key: str
    answer: str


# In the order in which they are tried. An embedder also reranks, and every pooling model has /pooling.
ROUTES = {
    COMPLETIONS: Route(
        {"prompt": "Hello", "max_tokens": 2, "temperature": 0, "ignore_eos": True}, "choices", "a completion"
    ),
    "/v1/embeddings": Route({"input": "Hello"}, "data", "an embedding"),
    "/v1/rerank": Route({"query": "Hello", "documents": ["Goodbye", "Good morning"]}, "results", "a ranking"),
    "/pooling": Route({"input": "Hello"}, "data", "a pooled output"),
}

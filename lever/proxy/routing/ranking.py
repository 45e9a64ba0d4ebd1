"""A ranking of documents, and the selection of those to expose."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lever.proxy.routing.items import SearchDocument

# The fraction of the best score that a document needs, by sensitivity.
_MIN_SCORE_RATIOS = {"lean": 0.6, "balanced": 0.2, "generous": 0.0}


class ScoredDocument(NamedTuple):
    document: SearchDocument
    score: float  # comparable only within one ranking; 0 is no match


@dataclass(frozen=True, slots=True)
class Ranking:
    ranked: list[ScoredDocument]  # best first
    method: Literal["fts5", "hybrid"]
    fallback_reason: str | None = None  # why it is not hybrid; contains no host path


def select_documents(ranking: Ranking, sensitivity: str, limit: int) -> list[SearchDocument]:
    """Return up to `limit` documents that meet the `sensitivity` threshold, best first."""
    top_ranked = ranking.ranked[:limit]
    return [
        document
        for document, score in top_ranked
        if score > 0 and score >= _MIN_SCORE_RATIOS[sensitivity] * top_ranked[0].score
    ]

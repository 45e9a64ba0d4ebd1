"""Hybrid semantic and lexical ranking. Importing this module requires the `routing` extra."""

import hashlib
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lever.common.limits.router import (
    MAX_CLAUSE_TOKENS,
    MAX_ITEM_TOKENS,
    MAX_KEYWORD_TOKENS,
    MAX_MESSAGE_TOKENS,
    MAX_RANKED_ITEMS,
    VECTOR_WRITE_BATCH_SIZE,
)
from lever.proxy.routing.embeddings import EmbeddingModel, Vectors, normalize_vectors
from lever.proxy.routing.items import SearchDocument
from lever.proxy.routing.lexical import Scores
from lever.proxy.routing.tokenizer import split_identifier, tokenize
from lever.proxy.routing.vector_cache import VectorCache

_LEXICAL_WEIGHT = 0.22  # relative to the semantic score
_CLAUSE_WEIGHT = 0.5  # of an item's best clause, against the whole message
_KEYWORDS_WEIGHT = 0.6  # of the message without its filler words, beside the message as written
_NAME_WEIGHT = 0.4  # of an item's name alone, beside its name and description
_COSINE_PRIOR_MEAN_AND_STD = (0.05, 0.08)  # the mean and deviation of a score among unrelated items
_BM25_PRIOR_MEAN_AND_STD = (0.0, 1.0)
_PRIOR_SAMPLE_SIZE = 10  # the weight of those priors, in documents


def embed_documents(
    model: EmbeddingModel, documents: Sequence[SearchDocument], cache_directory: Path, stop_event: threading.Event
) -> Vectors | None:
    """Return one vector per document, computing only those missing from the cache. Return None if `stop_event`
    is set.
    """
    weighted_texts = [_get_weighted_texts(document) for document in documents]
    keys = [
        hashlib.sha256(model.digest + ascii((MAX_ITEM_TOKENS, document_texts)).encode()).digest()
        for document_texts in weighted_texts
    ]
    cache = VectorCache(cache_directory)
    vectors_by_key = cache.read(keys)
    uncached_items = list(
        {
            key: document_texts
            for key, document_texts in zip(keys, weighted_texts, strict=True)
            if key not in vectors_by_key
        }.items()
    )
    for start in range(0, len(uncached_items), VECTOR_WRITE_BATCH_SIZE):
        new_vectors = {}
        for key, document_texts in uncached_items[start : start + VECTOR_WRITE_BATCH_SIZE]:
            if stop_event.is_set():
                return None
            vector = np.sum([weight * model.embed(text, MAX_ITEM_TOKENS) for text, weight in document_texts], axis=0)
            new_vectors[key] = normalize_vectors(vector).astype("<f4").tobytes()
        cache.write(new_vectors)
        vectors_by_key |= new_vectors
    return np.frombuffer(b"".join(vectors_by_key[key] for key in keys), dtype="<f4").reshape(
        len(documents), model.dimension_count
    )


def _get_weighted_texts(document: SearchDocument) -> list[tuple[str, float]]:
    name = split_identifier(document.op)
    return [(f"{name}: {document.description}", 1.0), (name, _NAME_WEIGHT)]


class VectorIndex:
    def __init__(self, model: EmbeddingModel, vectors: Vectors) -> None:
        self._model = model
        self._vectors = vectors

    def rank(self, texts: Sequence[str], lexical_scores: Sequence[Scores]) -> list[tuple[int, float]]:
        """Return the indexes and scores of the best documents. `texts` is the message followed by its clauses."""
        if not len(self._vectors) or not tokenize(texts[0]):
            return [(index, 0.0) for index in range(min(len(self._vectors), MAX_RANKED_ITEMS))]
        # Avoid `@`, which starts a pool of busy-waiting BLAS threads.
        semantic_matrix = np.einsum("td,id->ti", self._embed_message(texts), self._vectors)
        lexical_matrix = np.zeros_like(semantic_matrix)
        for row, text_scores in zip(lexical_matrix, lexical_scores, strict=True):
            row[list(text_scores)] = list(text_scores.values())
        combined_matrix = (1 - _LEXICAL_WEIGHT) * _standardize_scores(
            semantic_matrix, _COSINE_PRIOR_MEAN_AND_STD
        ) + _LEXICAL_WEIGHT * _standardize_scores(lexical_matrix, _BM25_PRIOR_MEAN_AND_STD)
        scores = (
            combined_matrix[0]
            if len(combined_matrix) == 1
            else (1 - _CLAUSE_WEIGHT) * combined_matrix[0] + _CLAUSE_WEIGHT * combined_matrix[1:].max(axis=0)
        )
        ranked_indexes = np.argsort(-scores, kind="stable")[:MAX_RANKED_ITEMS]
        return list(zip(ranked_indexes.tolist(), scores[ranked_indexes].clip(0).tolist(), strict=True))

    def _embed_message(self, texts: Sequence[str]) -> Vectors:
        keywords, *clauses = (" ".join(dict.fromkeys(tokenize(text))) for text in texts)
        embed = self._model.embed
        message_vector = embed(texts[0], MAX_MESSAGE_TOKENS) + _KEYWORDS_WEIGHT * embed(keywords, MAX_KEYWORD_TOKENS)
        return normalize_vectors(
            np.array([message_vector, *(embed(clause, MAX_CLAUSE_TOKENS) for clause in clauses)], dtype=np.float32)
        )


def _standardize_scores(rows: Vectors, prior: tuple[float, float]) -> Vectors:
    """Convert each row to z-scores, blending its mean and deviation with `prior`, since few documents give poor
    estimates.
    """
    sample_weight = rows.shape[1] / (rows.shape[1] + _PRIOR_SAMPLE_SIZE)
    mean = sample_weight * rows.mean(axis=1, keepdims=True) + (1 - sample_weight) * prior[0]
    deviation = sample_weight * rows.std(axis=1, keepdims=True) + (1 - sample_weight) * prior[1]
    z_scores: Vectors = (rows - mean) / deviation
    return z_scores

"""Rank documents against a message, off the event loop. It sees only the documents passed in and makes no access
decisions.

One thread ranks messages. Another loads the embedding model and embeds documents, so that a turn waits for neither.
"""

import asyncio
import heapq
import importlib.util
import itertools
import logging
import os
import queue
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lever.common.limits.router import MAX_CACHED_INDEXES, MAX_RANKED_ITEMS, MODEL_RETRY_DELAY_SECONDS
from lever.proxy.routing.items import SearchDocument
from lever.proxy.routing.lexical import LexicalIndex
from lever.proxy.routing.ranking import Ranking, ScoredDocument, select_documents
from lever.proxy.routing.tokenizer import normalize_message, split_clauses

if TYPE_CHECKING:
    from lever.proxy.routing.embeddings import EmbeddingModel
    from lever.proxy.routing.hybrid import VectorIndex

__all__ = ["Ranking", "Router", "ScoredDocument", "select_documents"]

_log = logging.getLogger(__name__)

_EXTRA_MODULES = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")
# Read when those libraries are imported. It disables their telemetry and their progress bars in the log.
_QUIET_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_NO_EXTRA_MESSAGE = "Matching by words only. To match by meaning too, install lever with its `routing` extra."
_NOT_READY_MESSAGE = "Matching by words only, until the embedding model is ready."
_LOAD_FAILED_MESSAGE = (
    "Matching by words only: the embedding model could not be downloaded or loaded ({}). lever will try again."
)


@dataclass(slots=True)
class _SearchIndex:
    documents: tuple[SearchDocument, ...]
    lexical_index: LexicalIndex
    vector_index: "VectorIndex | None" = None
    embedding_future: Future[None] | None = None  # the latest attempt to build `vector_index`


class Router:
    def __init__(self, cache_directory: Path, *, use_model: bool = True) -> None:
        self._cache_directory = cache_directory
        self._ranking_executor = ThreadPoolExecutor(1, "router")
        self._indexes: list[_SearchIndex] = []  # the most recently used first
        self._use_model = use_model and all(importlib.util.find_spec(name) for name in _EXTRA_MODULES)
        if self._use_model:
            os.environ.update(_QUIET_ENVIRONMENT)
        self._fallback_reason = _NOT_READY_MESSAGE if self._use_model else _NO_EXTRA_MESSAGE
        self._model: EmbeddingModel | None = None
        self._retry_at = 0.0
        self._should_redownload = False
        self._jobs: queue.SimpleQueue[tuple[_SearchIndex, Future[None]] | None] = queue.SimpleQueue()
        self._embedder_thread: threading.Thread | None = None
        self._compute_lock = threading.Lock()
        self._closed = threading.Event()

    async def rank(self, documents: tuple[SearchDocument, ...], message: str, *, wait: bool = False) -> Ranking:
        """Rank `documents` against `message`. Ranking is lexical until the embedding model is ready, unless `wait` is
        set.
        """
        ranking, embedding = await asyncio.wrap_future(self._ranking_executor.submit(self._rank, documents, message))
        if wait and embedding is not None:
            await asyncio.wrap_future(embedding)
            ranking, _ = await asyncio.wrap_future(self._ranking_executor.submit(self._rank, documents, message))
        return ranking

    def warm_up(self, documents: tuple[SearchDocument, ...]) -> None:
        """Start indexing `documents` in the background."""
        self._ranking_executor.submit(self._get_or_create_index, documents)

    def close(self) -> None:
        """Stop after the current step. This never waits for a download."""
        self._closed.set()
        self._ranking_executor.shutdown(cancel_futures=True)
        self._jobs.put(None)
        with self._compute_lock:  # a process that exits while a thread is in the model's native code aborts
            self._indexes.clear()

    def _rank(self, documents: tuple[SearchDocument, ...], message: str) -> tuple[Ranking, Future[None] | None]:
        index = self._get_or_create_index(documents)
        text = normalize_message(message)
        if index.vector_index is not None:
            texts = [text, *split_clauses(text)]
            best = index.vector_index.rank(texts, index.lexical_index.score_texts(texts))
            return Ranking([ScoredDocument(documents[position], score) for position, score in best], "hybrid"), None
        [scores] = index.lexical_index.score_texts([text])
        unmatched = (position for position in range(len(documents)) if position not in scores)
        order = itertools.chain(heapq.nlargest(MAX_RANKED_ITEMS, scores, key=scores.__getitem__), unmatched)
        ranked = [
            ScoredDocument(documents[position], scores.get(position, 0.0))
            for position in itertools.islice(order, MAX_RANKED_ITEMS)
        ]
        return Ranking(ranked, "fts5", self._fallback_reason), index.embedding_future

    def _get_or_create_index(self, documents: tuple[SearchDocument, ...]) -> _SearchIndex:
        index = (
            next((cached_index for cached_index in self._indexes if cached_index.documents is documents), None)
            or next((cached_index for cached_index in self._indexes if cached_index.documents == documents), None)
            or _SearchIndex(documents, LexicalIndex(documents))
        )
        index.documents = documents
        self._indexes = [index, *(cached_index for cached_index in self._indexes if cached_index is not index)][
            :MAX_CACHED_INDEXES
        ]
        idle = index.embedding_future is None or index.embedding_future.done()
        if self._use_model and idle and index.vector_index is None and time.monotonic() >= self._retry_at:
            index.embedding_future = Future()
            index.embedding_future.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for all
            self._jobs.put((index, index.embedding_future))
            if self._embedder_thread is None:  # a daemon, so that a stalled download cannot keep the process alive
                self._embedder_thread = threading.Thread(
                    target=self._process_embedding_jobs, name="embedder", daemon=True
                )
                self._embedder_thread.start()
        return index

    def _process_embedding_jobs(self) -> None:
        while job := self._jobs.get():
            index, future = job
            try:
                if time.monotonic() >= self._retry_at and any(cached_index is index for cached_index in self._indexes):
                    self._embed_index(index)
            except Exception as error:  # the hub, the tokenizer and the runtime share no narrower type
                self._retry_at = time.monotonic() + MODEL_RETRY_DELAY_SECONDS
                self._fallback_reason = _LOAD_FAILED_MESSAGE.format(type(error).__name__)
                _log.warning("%s", self._fallback_reason)
            future.set_result(None)

    def _embed_index(self, index: _SearchIndex) -> None:
        with self._compute_lock:
            from lever.proxy.routing import embeddings, hybrid
        if self._model is None:
            files = embeddings.fetch_model_files(force_download=self._should_redownload)
            with self._compute_lock:
                if self._closed.is_set():
                    return
                self._should_redownload = True  # if they fail to load, the next attempt downloads them again
                self._model = embeddings.EmbeddingModel(*files)
        self._fallback_reason = _NOT_READY_MESSAGE
        with self._compute_lock:
            vectors = hybrid.embed_documents(self._model, index.documents, self._cache_directory, self._closed)
            if vectors is not None:
                index.vector_index = hybrid.VectorIndex(self._model, vectors)

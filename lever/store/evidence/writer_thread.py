"""Run the operations on one database in order, in a dedicated thread. Those submitted during a commit share the
next.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lever.store.database import StoreError, savepoint, transaction

T = TypeVar("T")
DatabaseOperation = Callable[[sqlite3.Connection], T]


class DatabaseWriter:
    """Calls `connect` in its thread before the first operation, and `on_error` for each failed operation."""

    def __init__(self, connect: Callable[[], sqlite3.Connection], on_error: Callable[[BaseException], None]) -> None:
        self._connect, self._on_error = connect, on_error
        self._executor = ThreadPoolExecutor(1, "writer")
        self._db: sqlite3.Connection | None = None
        self._pending: list[tuple[DatabaseOperation[Any], asyncio.Future[Any]]] = []
        self._was_used = self._is_busy = False

    def submit(self, operation: DatabaseOperation[T]) -> asyncio.Future[T]:
        """Queue `operation`. It runs atomically, even if the returned future is cancelled."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        self._pending.append((operation, future))
        if not self._is_busy:
            self._was_used = self._is_busy = True
            loop.call_soon(self._start_batch)
        return future

    def close(self) -> None:
        """Finish the pending operations and stop the thread."""
        operations, self._pending = [operation for operation, _ in self._pending], []
        if operations:
            self._executor.submit(self._commit_batch, operations)
        if self._was_used:
            self._executor.submit(lambda: self._db.close() if self._db else None)
        self._executor.shutdown()

    def _start_batch(self) -> None:
        batch, self._pending = self._pending, []
        self._is_busy = bool(batch)
        if batch:
            commit = asyncio.get_running_loop().run_in_executor(
                self._executor, self._commit_batch, [operation for operation, _ in batch]
            )
            commit.add_done_callback(lambda _: self._finish_batch([future for _, future in batch], commit))

    def _finish_batch(self, futures: list[asyncio.Future[Any]], commit: asyncio.Future[list[Any]]) -> None:
        error = commit.exception()
        for future, result in zip(futures, [error] * len(futures) if error else commit.result(), strict=True):
            if isinstance(result, BaseException):
                self._on_error(result)
                if not future.cancelled():
                    future.set_exception(result)
                    future.exception()  # mark it as retrieved; the error is already reported
            elif not future.cancelled():
                future.set_result(result)
        self._start_batch()

    def _commit_batch(self, operations: list[DatabaseOperation[Any]]) -> list[Any]:
        """Run `operations` in one transaction. A StoreError fails only its operation; an SQLite error fails all of
        them.
        """
        db = self._db = self._db or self._connect()
        results: list[Any] = []
        with transaction(db):
            for operation in operations:
                try:
                    with savepoint(db):
                        results.append(operation(db))
                except StoreError as error:
                    results.append(error)
        return results

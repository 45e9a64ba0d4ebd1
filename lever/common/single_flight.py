"""Deduplicates concurrent work: it runs once, however many callers wait for it."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class SingleFlight(Generic[_T]):
    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[_T]] = {}

    async def run_once(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        """Wait for the task under `key`, starting `work` if there is none. Cancelling one caller does not cancel the
        task.
        """
        task = self._tasks.get(key)
        if task is None:
            task = self._tasks[key] = asyncio.create_task(self._run(key, work))
        return await asyncio.shield(task)

    def cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        try:
            return await work()
        finally:
            del self._tasks[key]

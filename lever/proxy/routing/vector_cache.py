"""An on-disk vector cache shared between processes. It is only an optimization: any error counts as a miss."""

import contextlib
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from lever.common.files import ensure_private_directory
from lever.common.limits.router import CACHE_BUSY_TIMEOUT_SECONDS, MAX_CACHED_VECTORS

_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class VectorCache:
    def __init__(self, directory: Path) -> None:
        self._path = directory / "vectors.db"

    def read(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        vectors = {}
        with self._open() as database:
            for key in keys:
                for vector, checksum in database.execute("SELECT vector, checksum FROM vectors WHERE key = ?", (key,)):
                    if isinstance(vector, bytes) and zlib.crc32(key + vector) == checksum:
                        vectors[key] = vector
        return vectors

    def write(self, vectors: Mapping[bytes, bytes]) -> None:
        rows = ((key, vector, zlib.crc32(key + vector)) for key, vector in vectors.items())
        with self._open() as database, database:
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
            database.execute(
                "DELETE FROM vectors WHERE rowid <= (SELECT max(rowid) FROM vectors) - ?", (MAX_CACHED_VECTORS,)
            )

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """Yield the cache database, or an empty one if it cannot be opened. SQLite errors in the block are
        suppressed.
        """
        try:
            ensure_private_directory(self._path.parent)
            database = _connect(self._path)
        except (OSError, sqlite3.Error) as error:
            self._delete_if_corrupt(error)
            database = _connect(":memory:")
        try:
            with contextlib.closing(database):
                yield database
        except sqlite3.Error as error:
            self._delete_if_corrupt(error)

    def _delete_if_corrupt(self, error: Exception) -> None:
        if getattr(error, "sqlite_errorcode", None) in _CORRUPTION_CODES:
            with contextlib.suppress(OSError):
                self._path.unlink()


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=CACHE_BUSY_TIMEOUT_SECONDS)
    try:
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB, checksum INTEGER)")
    except sqlite3.Error:
        database.close()
        raise
    return database

"""The owner's approved definitions: one record per tool, written atomically."""

import sqlite3

import msgspec

from lever.store.database import RESTORE_HINT, StoreError, fetch_rows, transaction

DefinitionVariants = dict[str, bytes]  # canonical JSON by its digest, the oldest first


class ToolApprovals(msgspec.Struct, frozen=True):
    # whether a first listing has been recorded, which may have been empty
    has_baseline: bool = msgspec.field(default=False, name="pinned")
    ops: dict[str, DefinitionVariants] = {}
    instructions: DefinitionVariants = {}
    # For read-only agents: by op, then by the agent whose process listed it ("" if all get the same), a digest.
    read_only: dict[str, dict[str, str]] = {}


class ApprovedDefinitionStore:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def load(self) -> dict[str, ToolApprovals]:
        rows = fetch_rows(self._db, "SELECT tool, approved FROM pins")
        try:
            return {tool: msgspec.msgpack.decode(record, type=ToolApprovals) for tool, record in rows}
        except (msgspec.DecodeError, TypeError):
            raise StoreError("the pinned definitions in .lever-state/lever.db are corrupt", RESTORE_HINT) from None

    def save(self, tool: str, approved: ToolApprovals) -> None:
        with transaction(self._db, durable=True):
            self._db.execute("INSERT OR REPLACE INTO pins VALUES (?, ?)", [tool, msgspec.msgpack.encode(approved)])

    def delete(self, tool: str) -> None:
        with transaction(self._db, durable=True):
            self._db.execute("DELETE FROM pins WHERE tool = ?", [tool])

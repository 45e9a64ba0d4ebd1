"""The arguments and responses of recorded calls, and the replay cursors.

They use a separate database and thread, so that a large response never delays an audit commit or the event loop.
Writes run in submission order. An agent's records evict only its own. A conversation that lost records is marked
`cut`, because counting identical calls in it would replay the wrong responses.
"""

import asyncio
import contextlib
import functools
import logging
import sqlite3
from typing import NamedTuple

from lever.common.limits import MIB
from lever.common.limits.store import EVIDENCE_BATCH_ROWS, EVIDENCE_ROW_OVERHEAD_BYTES, MAX_REPLAY_CURSORS
from lever.store.database import StoreError, open_database_file, read_file, transaction
from lever.store.evidence.writer_thread import DatabaseWriter
from lever.store.state_paths import StatePaths

_log = logging.getLogger(__name__)

# Entry N takes the file from format N to N + 1. The large columns come last, so that reading the others skips them.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE records (
            id INTEGER PRIMARY KEY AUTOINCREMENT, agent TEXT NOT NULL, conversation TEXT NOT NULL, turn TEXT NOT NULL,
            digest BLOB NOT NULL, audit INTEGER NOT NULL, time REAL NOT NULL, tool TEXT NOT NULL, op TEXT NOT NULL,
            bytes INTEGER NOT NULL, outcome TEXT NOT NULL, kind TEXT, boxed INTEGER, arguments BLOB NOT NULL,
            answer BLOB)""",
        "CREATE INDEX by_agent ON records (agent)",
        "CREATE INDEX by_time ON records (time)",
        "CREATE INDEX by_conversation ON records (conversation)",
        "CREATE INDEX by_digest ON records (digest, agent, conversation)",
        "CREATE INDEX running ON records (audit) WHERE outcome = 'started'",
        """CREATE TABLE conversations (
            agent TEXT NOT NULL, conversation TEXT NOT NULL, calls INTEGER NOT NULL, bytes INTEGER NOT NULL,
            first REAL NOT NULL, last REAL NOT NULL, cut INTEGER NOT NULL, PRIMARY KEY (conversation, agent))""",
        "CREATE TABLE usage (agent TEXT PRIMARY KEY, bytes INTEGER NOT NULL)",
        """CREATE TABLE places (
            id INTEGER PRIMARY KEY, agent TEXT NOT NULL, conversation TEXT NOT NULL, turn TEXT NOT NULL,
            digest BLOB NOT NULL, record INTEGER NOT NULL, UNIQUE (conversation, agent, turn, digest))""",
        """CREATE TRIGGER added AFTER INSERT ON records BEGIN
            INSERT INTO usage VALUES (new.agent, new.bytes) ON CONFLICT (agent) DO UPDATE SET bytes = bytes + new.bytes;
            INSERT INTO conversations VALUES (new.agent, new.conversation, 1, new.bytes, new.time, new.time, 0)
                ON CONFLICT (conversation, agent)
                DO UPDATE SET calls = calls + 1, bytes = bytes + new.bytes, last = new.time;
        END""",
        """CREATE TRIGGER grown AFTER UPDATE OF bytes ON records BEGIN
            UPDATE usage SET bytes = bytes + new.bytes - old.bytes WHERE agent = new.agent;
            UPDATE conversations SET bytes = bytes + new.bytes - old.bytes
                WHERE agent = new.agent AND conversation = new.conversation;
        END""",
        """CREATE TRIGGER removed AFTER DELETE ON records BEGIN
            UPDATE usage SET bytes = bytes - old.bytes WHERE agent = old.agent;
            UPDATE conversations SET calls = calls - 1, bytes = bytes - old.bytes, cut = 1
                WHERE agent = old.agent AND conversation = old.conversation;
            DELETE FROM conversations WHERE agent = old.agent AND conversation = old.conversation AND calls = 0;
        END""",
        """CREATE TRIGGER ended AFTER DELETE ON conversations BEGIN
            DELETE FROM places WHERE agent = old.agent AND conversation = old.conversation;
        END""",
    ),
)

_SAME_CALL_SQL = "agent = :agent AND conversation = :conversation AND digest = :digest"
_CONVERSATION_SQL = "conversation = ? AND agent = ?"


class ReplayKey(NamedTuple):
    """The key that a replay matches. `digest` covers the tool, the op and the arguments."""

    agent: str
    conversation: str
    turn: str
    digest: bytes


class RecordedResponse(NamedTuple):
    kind: str  # "result", "error" or "refusal"
    body: bytes
    # whether structured content is wrapped for a handshake-era client; None leaves it unchanged
    is_output_wrapped: bool | None = None


class ReplayMiss(NamedTuple):
    is_truncated: bool = False


def open_evidence_database(state_paths: StatePaths) -> sqlite3.Connection:
    return open_database_file(state_paths, state_paths.evidence, MIGRATIONS)


def read_evidence(state_paths: StatePaths) -> sqlite3.Connection:
    return read_file(state_paths, state_paths.evidence, MIGRATIONS)


class EvidenceStore:
    """Opens its database lazily. Awaiting a method raises StoreError if the operation failed."""

    def __init__(self, state_paths: StatePaths, retention_seconds: float, max_megabytes: int) -> None:
        self.retention_seconds = retention_seconds
        self.max_megabytes = max_megabytes  # for each agent
        self.trimmed_agents: frozenset[str] = (
            frozenset()
        )  # agents that lost records to `max_megabytes` since the broker started
        self._state_paths = state_paths
        self._writer = DatabaseWriter(self._connect, lambda error: _log.error("evidence was not written: %s", error))
        self._submit = self._writer.submit

    def begin_record(
        self, key: ReplayKey, audit_record_id: int, now: float, tool: str, op: str, arguments: bytes, resumed: bool
    ) -> asyncio.Future[None]:
        """Record a call that is about to be sent. A later round reuses the record of the previous round."""

        def write(db: sqlite3.Connection) -> None:
            previous_round_sql = f"SELECT max(id) FROM records WHERE {_SAME_CALL_SQL} AND outcome = 'asked'"
            resume_sql = f"UPDATE records SET outcome = 'started', audit = :audit WHERE id = ({previous_round_sql})"
            if resumed and db.execute(resume_sql, key._asdict() | {"audit": audit_record_id}).rowcount:
                return
            row = *key, audit_record_id, now, tool, op, EVIDENCE_ROW_OVERHEAD_BYTES + len(arguments), arguments
            db.execute(
                "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'started', NULL, NULL, ?, NULL)", row
            )
            self._evict_over_quota(db, key.agent)

        return self._submit(write)

    def finish_record(
        self, agent: str, audit_record_id: int, outcome: str, response: RecordedResponse | None
    ) -> asyncio.Future[None]:
        def write(db: sqlite3.Connection) -> None:
            kind, body, is_output_wrapped = response or (None, None, None)
            sql = "UPDATE records SET kind = ?, answer = ?, boxed = ?, bytes = bytes + ?, outcome = ?"
            values = kind, body, is_output_wrapped, len(body or b""), outcome, audit_record_id
            updated_count = db.execute(f"{sql} WHERE audit = ? AND outcome = 'started'", values).rowcount
            if response and not updated_count:
                raise StoreError("the record of a call was deleted while it ran")
            if response:
                self._evict_over_quota(db, agent, audit_record_id)

        return self._submit(write)

    def replay_response(self, key: ReplayKey) -> asyncio.Future[RecordedResponse | ReplayMiss]:
        """Return the next recorded response to this call that the turn has not yet received."""
        return self._submit(functools.partial(_read_next_response, key))

    def reset_replay_cursors(self, conversation: str, agent: str) -> asyncio.Future[int]:
        return self._submit(
            lambda db: db.execute(f"DELETE FROM places WHERE {_CONVERSATION_SQL}", (conversation, agent)).rowcount
        )

    def delete_conversation(self, conversation: str, agent: str) -> asyncio.Future[int]:
        return self._submit(
            lambda db: db.execute(f"DELETE FROM records WHERE {_CONVERSATION_SQL}", (conversation, agent)).rowcount
        )

    async def prune(self, now: float) -> None:
        """Delete expired records in batches, so that calls can proceed between them."""
        if not self._state_paths.evidence.exists():
            return
        sql = "DELETE FROM records WHERE id IN (SELECT id FROM records WHERE time < ? LIMIT ?)"
        while await self._submit(
            lambda db: db.execute(sql, (now - self.retention_seconds, EVIDENCE_BATCH_ROWS)).rowcount
        ):
            pass
        await self._submit(_evict_replay_cursors)

    def close(self) -> None:
        """Finish the writes that are waiting."""
        self._writer.close()

    def _connect(self) -> sqlite3.Connection:
        with contextlib.ExitStack() as on_failure:
            db = on_failure.enter_context(contextlib.closing(open_evidence_database(self._state_paths)))
            with transaction(db):
                db.execute("PRAGMA secure_delete = ON")
                db.execute("UPDATE records SET outcome = 'interrupted' WHERE outcome = 'started'")
            on_failure.pop_all()
        return db

    def _evict_over_quota(self, db: sqlite3.Connection, agent: str, protected_audit_id: int = 0) -> None:
        oldest_sql = (
            "SELECT id FROM records WHERE agent = ? AND outcome != 'started' AND audit != ? ORDER BY id LIMIT 1"
        )
        while db.execute("SELECT bytes FROM usage WHERE agent = ?", [agent]).fetchone()[0] > self.max_megabytes * MIB:
            if not db.execute(f"DELETE FROM records WHERE id = ({oldest_sql})", (agent, protected_audit_id)).rowcount:
                message = f"the calls that {agent} has in progress need more than {self.max_megabytes} MiB"
                raise StoreError(message, "Raise `broker.evidence_mb`.")
            if agent not in self.trimmed_agents:
                self.trimmed_agents |= {agent}
                _log.warning("%s", describe_trimmed_evidence(agent))


def describe_trimmed_evidence(agent: str) -> str:
    return f"evidence of {agent} was deleted before `broker.evidence_keep`; increase `broker.evidence_mb` to keep more"


def _read_next_response(key: ReplayKey, db: sqlite3.Connection) -> RecordedResponse | ReplayMiss:
    parameters = key._asdict()
    if db.execute(
        f"SELECT 1 FROM conversations WHERE {_CONVERSATION_SQL} AND cut", (key.conversation, key.agent)
    ).fetchone():
        return ReplayMiss(is_truncated=True)
    selection_sql = f"FROM records INDEXED BY by_digest WHERE {_SAME_CALL_SQL}"
    # A recorded turn replays its own responses; otherwise every turn would get those of the first.
    if key.turn and db.execute(f"SELECT 1 {selection_sql} AND turn = :turn", parameters).fetchone():
        selection_sql += " AND turn = :turn"
    cursor_sql = f"ifnull((SELECT record FROM places WHERE {_SAME_CALL_SQL} AND turn = :turn), 0)"
    sql = (
        f"SELECT id, kind, answer, boxed {selection_sql} AND kind IS NOT NULL AND id > {cursor_sql} ORDER BY id LIMIT 1"
    )
    if (row := db.execute(sql, parameters).fetchone()) is None:
        return ReplayMiss()
    db.execute("INSERT OR REPLACE INTO places VALUES (NULL, ?, ?, ?, ?, ?)", (*key, row[0]))
    return RecordedResponse(*row[1:])


def _evict_replay_cursors(db: sqlite3.Connection) -> None:
    sizes = db.execute("SELECT agent, count(*) FROM places GROUP BY agent HAVING count(*) > ?", [MAX_REPLAY_CURSORS])
    for agent, size in sizes.fetchall():
        oldest_sql = "SELECT id FROM places WHERE agent = ? ORDER BY id LIMIT ?"
        db.execute(f"DELETE FROM places WHERE id IN ({oldest_sql})", (agent, size - MAX_REPLAY_CURSORS))

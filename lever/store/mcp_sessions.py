"""The state that a handshake-era client sets in its MCP session after `initialize`. Default state is not stored."""

import contextlib
import sqlite3
from collections import defaultdict

import msgspec

from lever.common.limits.calls import MAX_STORED_SESSIONS
from lever.store.database import StoreError, fetch_rows, transaction


class SessionState(msgspec.Struct, frozen=True, omit_defaults=True):
    ended: bool = False
    log_level: str | None = None
    uris: frozenset[str] = frozenset()


_DEFAULT_STATE = SessionState()


class SessionStateStore:
    """Session state grants nothing, so write errors are ignored: the state then lasts until the broker stops."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._states: defaultdict[str, dict[str, SessionState]] = defaultdict(dict)  # oldest first
        for agent, key, state in fetch_rows(db, "SELECT agent, key, notes FROM mcp_sessions ORDER BY rowid"):
            self._states[agent][key] = msgspec.json.decode(state, type=SessionState)

    def get(self, agent: str, key: str) -> SessionState:
        return self._states[agent].get(key, _DEFAULT_STATE)

    def put(self, agent: str, key: str, state: SessionState) -> None:
        agent_states = self._states[agent]
        agent_states.pop(key, None)
        evicted_key = ""
        if len(agent_states) >= MAX_STORED_SESSIONS:
            evicted_key = next(
                (old_key for old_key in agent_states if agent_states[old_key].ended), next(iter(agent_states))
            )
            del agent_states[evicted_key]
        agent_states[key] = state
        with contextlib.suppress(StoreError), transaction(self._db):
            self._db.execute("DELETE FROM mcp_sessions WHERE agent = ? AND key IN (?, ?)", [agent, key, evicted_key])
            self._db.execute("INSERT INTO mcp_sessions VALUES (?, ?, ?)", [agent, key, msgspec.json.encode(state)])

import asyncio

from lever.store.audit.log import AuditFilter, AuditLog
from lever.store.audit.statistics import summarize_activity
from lever.store.evidence.queries import list_conversations
from lever.store.evidence.store import EvidenceStore, RecordedResponse, ReplayKey

NOW = 1_800_000_000


def test_activity_counts_by_time_even_if_the_clock_was_set_back(db):
    log = AuditLog(db, 3600, 1000)

    async def write():
        for ms, second in enumerate([0, 1, 25, 2, 99, 3, -5, 26], 1):
            log.finish_record(
                await log.begin_record(NOW + second, "worker", "call"), "error" if second == 25 else "ok", None, ms
            )
        await log.begin_record(NOW + 4, "worker", "call", reason="no_grant")

    asyncio.run(write())
    matches = summarize_activity(db, AuditFilter(agent="worker"), NOW, NOW + 30, 3)
    assert [list(bucket.values())[1:] for bucket in matches] == [
        [5, 1, 0, 2, 6],
        [0, 0, 0, None, None],
        [2, 0, 1, 3, 8],
    ]


def test_old_evidence_is_removed(state_paths):
    store = EvidenceStore(state_paths, 60, 1)

    async def write():
        for row, (name, age) in enumerate([("old", 100), ("long", 100), ("long", 0), ("new", 0)], 1):
            await store.begin_record(ReplayKey("worker", name, "", b"d"), row, NOW - age, "db", "read", b"{}", False)
            await store.finish_record("worker", row, "ok", RecordedResponse("result", b"{}"))
        await store.prune(NOW)

    asyncio.run(write())
    store.close()
    left = {entry["conversation"]: (entry["calls"], entry["cut"]) for entry in list_conversations(state_paths)}
    assert left == {"long": (1, True), "new": (1, False)}

"""What a conversation keeps, and what a page is given."""

import asyncio

from lever.admin.chat.transcript import Transcript
from lever.common.limits.chat import MAX_RETAINED_EVENT_BYTES


def read_events(transcript, after):
    return asyncio.run(transcript.read_events(after, 0))["events"]


def test_pieces_are_joined_only_until_a_page_has_seen_them():
    transcript = Transcript()
    transcript.add_reply_chunk("text", "a")
    transcript.add_reply_chunk("text", "b")
    assert read_events(transcript, 0) == [{"id": 1, "kind": "text", "text": "ab"}]
    transcript.add_reply_chunk("text", "c")
    assert read_events(transcript, 1) == [{"id": 2, "kind": "text", "text": "c"}]


def test_the_oldest_events_go_and_an_id_from_another_broker_reads_from_the_top():
    transcript = Transcript()
    for _ in range(5):
        transcript.add_event("user", text="x" * (MAX_RETAINED_EVENT_BYTES // 3))
    assert [event["id"] for event in read_events(transcript, 99)] == [4, 5]

"""A flooding peer is throttled while a lighter one is active, and only then."""

import heapq

import pytest

from lever.common.limits import net as limits
from lever.net.fair_scheduler import FairScheduler, PeerUsage


def count_served_requests(peers, seconds=3.0):
    """Run closed loops of `(callers, bytes)` on a server that takes 0.2 ms a request. Count the last second's."""
    scheduler, own = FairScheduler(), [PeerUsage() for _ in peers]
    due = [(0.0, peer, caller) for peer, (callers, _) in enumerate(peers) for caller in range(callers)]
    counts = [0] * len(peers)
    while due[0][0] < seconds:
        now, peer, caller = heapq.heappop(due)
        start = now + scheduler.schedule_request(own[peer], caller, peers[peer][1], now)
        counts[peer] += seconds - 1 <= start < seconds
        heapq.heappush(due, (start + 0.0002, peer, caller))
    return counts


def test_single_peer_is_never_throttled():
    assert count_served_requests([(4, 100)]) == [pytest.approx(20_000, rel=0.01)]


def test_peers_with_similar_load_are_never_throttled():
    assert count_served_requests([(4, 100), (2, 100)]) == pytest.approx([20_000, 10_000], rel=0.01)


def test_peer_with_many_connections_is_throttled():
    assert count_served_requests([(256, 100), (1, 100)], 2.0) == pytest.approx(
        [limits.THROTTLED_UNITS_PER_SECOND, 5000], rel=0.05
    )


def test_large_requests_are_throttled_by_size():
    assert count_served_requests([(1, 99 * limits.COST_UNIT_BYTES), (1, 100)]) == pytest.approx([20, 5000], rel=0.06)


def test_throttling_ends_when_the_other_peer_is_idle():
    scheduler, heavy, light = FairScheduler(), PeerUsage(), PeerUsage()
    scheduler.schedule_request(light, 0, 0, 0.0)
    assert [scheduler.schedule_request(heavy, caller, 0, 0.1) for caller in range(5)] == [0.0] * 5
    assert max(scheduler.schedule_request(heavy, caller, 0, 0.3) for caller in range(1000)) > 0
    assert (
        max(scheduler.schedule_request(heavy, caller, 0, 0.3 + limits.ACTIVE_WINDOW_SECONDS) for caller in range(1000))
        == 0
    )


def test_slow_small_requests_are_throttled_by_duration():
    scheduler, heavy, light = FairScheduler(), PeerUsage(), PeerUsage()
    now = 0.0
    for _ in range(20):
        scheduler.schedule_request(light, 0, 0, now)
        now += scheduler.schedule_request(heavy, 0, 0, now) + 0.1
        heavy.uncharged_seconds += 0.1
    assert 2.0 / now == pytest.approx(limits.THROTTLED_UNITS_PER_SECOND * limits.COST_UNIT_SECONDS, rel=0.25)

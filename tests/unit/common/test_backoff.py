from lever.common.backoff import get_backoff_delay


def test_delay_doubles_up_to_the_maximum():
    assert [get_backoff_delay(failure_count, 0.5, 3) for failure_count in range(5)] == [0.5, 1, 2, 3, 3]


def test_large_failure_count_does_not_overflow():
    assert get_backoff_delay(1_000_000, 0.5, 30) == 30

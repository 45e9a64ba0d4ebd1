import json
import signal

import pytest

from lever.common.log_tail import tail_log


@pytest.fixture
def log(lever, tmp_path):
    lever("init")
    (tmp_path / ".lever-state/logs").mkdir(parents=True)
    return tmp_path / ".lever-state/logs/db.log"


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def rotate_log(path):
    path.replace(f"{path}.1")


def test_last_lines_reach_back_into_the_rotated_file(lever, log):
    append_text(log, "1\n2\n")
    rotate_log(log)
    append_text(log, "3\n")
    assert lever("logs", "db", "-n", 2).out == "2\n3\n"
    assert lever("logs", "db", "-n", 0).out == ""
    assert json.loads(lever("logs", "db", "-n", 1, "--json").out) == {"tool": "db", "line": "3"}


def test_what_a_tool_printed_cannot_drive_the_terminal(lever, log):
    log.write_bytes(b"\x1b[2Jhello\xff\r\n")
    assert lever("logs", "db").out == "\\x1b[2Jhello\ufffd\n"


def test_unknown_tool_is_distinguished_from_an_empty_log(lever, log):
    assert "logged nothing yet" in lever("logs", "db").err
    (log.parent.parent / "outside.log").write_text("not a log")
    for name in ("bd", "../outside"):
        result = lever("logs", name, status=1)
        assert (result.out, "lever, db" in result.err) == ("", True)


def test_following_loses_and_repeats_no_line(log):
    append_text(log, "1\n")
    lines = tail_log(log, 10, follow=True)
    assert next(lines) == "1"
    for number in "234":  # two rotations between two looks
        append_text(log, f"{number}\n")
        if number != "4":
            rotate_log(log)
    assert [next(lines) for _ in range(3)] == ["2", "3", "4"]
    log.unlink()
    append_text(log, "after a deletion\n")
    assert next(lines) == "after a deletion"
    log.write_text("emptied\n")
    assert next(lines) == "emptied"
    lines.close()


def test_ctrl_c_ends_following_quietly(log, spawn):
    append_text(log, "1\n")
    logs = spawn("logs", "db", "--follow", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert logs.stdout.readline() == "1\n"
    logs.send_signal(signal.SIGINT)
    assert (logs.wait(), logs.stderr.read().strip()) == (130, "")

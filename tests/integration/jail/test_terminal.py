"""`lever run` typed into a real shell, on a real pty."""

import os
import re
import sys
import termios

import pytest

from lever.sandbox.jail.escape_filter import EscapeSequenceFilter
from tests.integration.jail.helpers import PROMPT

JOB_SCRIPT = """
import fcntl, os, signal, sys, termios

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

signal.signal(signal.SIGWINCH, lambda *_: say("size", *os.get_terminal_size()))
signal.signal(signal.SIGCONT, lambda *_: say("resumed"))
say("size", *os.get_terminal_size())
for line in sys.stdin:
    if line == "push\\n":
        try:
            for letter in b"echo pushed$((1+1))\\n":
                fcntl.ioctl(0, termios.TIOCSTI, bytes([letter]))
        except OSError:  # newer kernels refuse it altogether
            pass
        break
    say("got", line.strip())
"""


@pytest.fixture(scope="module", autouse=True)
def job_script(jails):
    (jails.tree / "job.py").write_text(JOB_SCRIPT)


def test_typing_resizing_suspending_and_interrupting(shell):
    cooked = termios.tcgetattr(shell.slave)
    shell.type(f"{shell.run} {sys.executable} job.py\n")
    shell.expect("size 100 30")
    assert not termios.tcgetattr(shell.slave)[3] & termios.ICANON
    termios.tcsetwinsize(shell.master, (40, 120))
    shell.expect("size 120 40")

    shell.type("\x1a")
    shell.expect(f"(?s)Stopped.*{PROMPT}")
    assert termios.tcgetattr(shell.slave) == cooked
    shell.type("fg\n")
    shell.expect("resumed")
    shell.type("onx\x7fe\r")
    shell.expect("got one")

    shell.type("\x03")
    shell.expect(PROMPT)
    assert termios.tcgetattr(shell.slave) == cooked
    shell.type("echo code $?\n")
    shell.expect("code 130")


def test_the_jail_does_not_hold_the_owners_terminal_and_cannot_type_into_it(shell):
    shell.type(f"{shell.run} sh -c 'stat -L -c held=%d:%i. /proc/[0-9]*/fd/* 2>/dev/null; {sys.executable} job.py'\n")
    stored, owners = shell.expect("size 100 30"), os.fstat(shell.slave)
    assert len(re.findall(r"held=\d", stored)) > 6
    assert f"held={owners.st_dev}:{owners.st_ino}." not in stored
    shell.type("push\r")
    shell.expect(PROMPT)
    shell.type("echo end$((1+1))\n")
    assert "pushed2" not in shell.expect("end2")


def test_a_pipeline_keeps_its_pipe_and_the_terminal_its_mode(shell):
    cooked = termios.tcgetattr(shell.slave)
    shell.type(f"{shell.run} sh -c 'test -p /dev/stdout && echo piped && cat' | sed -u 's/^/got /'\n")
    shell.expect("got piped")
    assert termios.tcgetattr(shell.slave) == cooked
    shell.type("one\n\x04")
    shell.expect("got one\r\n")
    shell.expect(PROMPT)


def test_a_run_in_the_background_is_not_stopped(shell, jails):
    shell.type(f"{shell.run} touch finished & wait $!; echo code $?\n")
    shell.expect("code 0")
    assert (jails.tree / "finished").exists()


def test_the_clipboard_is_out_of_reach_and_a_late_response_does_not_reach_the_shell(shell, jails):
    (jails.tree / "asks").write_text("<\x1b]52;c;aGk=\x07\x1b[5n\x1b[1m\x1b[6n>")
    shell.type(f"{shell.run} cat asks\n")
    assert "<\x1b[1m\x1b[6n>" in shell.expect(r"\x1b\[5n")
    shell.type("\x1b[7;7R\x1b[0n")
    shell.expect(PROMPT)
    shell.type("echo end$((1+1))\n")
    assert "7R" not in shell.expect("end2")


SAFE_SEQUENCES = "é\r\n\x1b[38;2;1;2;3m\x1b[?25;1049h\x1b(B\x1b]0;title\x07\x1b]8;;https://example.com\x1b\\"
UNSAFE_SEQUENCES = [
    "\x1b]52;c;?\x1b\\",
    "\x1bP$qm\x1b\\",
    "\x1b_Ga=q\x1b\\",
    "\x1b[21t",
    "\x1bZ",
    "\x05",
    "\x9b",
    "\x1b[?2l",
]


@pytest.mark.parametrize("size", [1, 3, 10_000])
def test_only_listed_sequences_pass_however_they_are_split(size):
    for unsafe in (*UNSAFE_SEQUENCES, "\x1b[6n", "\x1b[?1004h", f"\x1b]0;{'a' * 5000}\x07", "\x1b\x1b[c"):
        data, escapes = f"{SAFE_SEQUENCES}{unsafe}[c".encode(), EscapeSequenceFilter()
        displayed = b"".join(
            escapes.feed(data[offset : offset + size], is_input_forwarded=False) for offset in range(0, len(data), size)
        )
        assert displayed.decode() == f"{SAFE_SEQUENCES}[c"
    assert EscapeSequenceFilter().feed("".join(UNSAFE_SEQUENCES).encode(), is_input_forwarded=True) == b""

"""The terminal's display state after a run."""

import pytest

from lever.sandbox.jail.escape_filter import EscapeSequenceFilter
from tests.integration.jail.helpers import PROMPT


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("text \x1b[31mred\x1b[0m", ""),
        ("\x1b[?1049h\x1b[?25l\x1b[?25h\x1b[?1049l", ""),
        ("\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"),
        ("\x1b[?1;2004h\x1b[?1l", "\x1b[?2004l"),
        ("\x1b[2;9r\x1b[7m\x1b(0", "\x1b(B\x1b[m\x1b7\x1b[r\x1b8"),
    ],
)
def test_only_the_changes_still_in_effect_are_reset(output, expected):
    escapes = EscapeSequenceFilter()
    escapes.feed(output.encode(), is_input_forwarded=True)
    assert escapes.screen_state.build_reset_sequence() == expected.encode()


def test_a_killed_run_leaves_the_normal_screen_and_a_visible_cursor(shell):
    shell.type(f"""{shell.run} sh -c 'printf "\\033[?1049h\\033[?25l"; kill -9 $$'\n""")
    shell.expect(r"\x1b\[\?25l")
    assert "\x1b[?25h\x1b[?1049l" in shell.expect(PROMPT)

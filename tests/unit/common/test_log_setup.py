import logging
import sys

from lever.common.log_setup import LogFormatter
from lever.common.masking.masker import SecretMasker

CREDENTIAL = "first-line-8f3a1c\nsecond-line-77b2e0"


def format_record(message, exc_info=None):
    masker = SecretMasker()
    masker.add(CREDENTIAL)
    record = logging.LogRecord("lever.net.tunnel", logging.WARNING, "", 0, "%s", (message,), exc_info)
    return LogFormatter(masker.mask_text, include_time=False).format(record)


def test_line_has_level_and_module():
    assert format_record("closed") == "WARNING net.tunnel: closed"


def test_newline_in_message_does_not_start_a_line():
    assert len(format_record("a\nERROR forged: b").splitlines()) == 1


def test_multiline_credential_is_masked_in_message():
    assert "-line-" not in format_record(f"rejected {CREDENTIAL}")


def test_credential_is_masked_in_traceback():
    try:
        raise ValueError(CREDENTIAL)
    except ValueError:
        text = format_record("failed", sys.exc_info())
    assert "ValueError" in text
    assert "-line-" not in text

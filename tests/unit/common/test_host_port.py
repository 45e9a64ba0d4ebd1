import pytest

from lever.common.host_port import format_host_port, split_host_port


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a.test", ("a.test", None)), ("a:65535", ("a", 65535)), ("[::1]", ("[::1]", None)), ("[::1]:1", ("[::1]", 1))],
)
def test_host_and_optional_port_are_split(text, expected):
    assert split_host_port(text) == expected


@pytest.mark.parametrize("port", ["", "0", "080", "65536", "+80", "80\n", "\u0668\u0660"])
def test_invalid_port_is_rejected(port):
    with pytest.raises(ValueError, match="port from 1 to 65535"):
        split_host_port(f"a.test:{port}")


def test_only_ipv6_host_is_formatted_with_brackets():
    assert [format_host_port(host, 80) for host in ("::1", "a.test")] == ["[::1]:80", "a.test:80"]

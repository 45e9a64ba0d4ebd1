"""Line framing does not depend on how the stream is cut."""

from hypothesis import given
from hypothesis import strategies as st

from lever.net.line_protocol import LineProtocol


class LineRecorder(LineProtocol):
    max_line_bytes = 600

    def __init__(self):
        super().__init__()
        self.lines = []

    def line_received(self, line):
        self.lines.append(line)

    def line_too_long(self, head, tail):
        self.lines.append((head, tail))


@given(st.lists(st.sampled_from([0, 1, 600, 601, 2000]), max_size=5), st.integers(1, 3000))
def test_any_chunking_gives_the_same_lines(sizes, step):
    lines = [(b"abcdefg" * size)[:size] for size in sizes]
    stream, reader = b"".join(line + b"\n" for line in lines), LineRecorder()
    for start in range(0, len(stream), step):
        reader.data_received(stream[start : start + step])
    assert reader.lines == [line if len(line) <= 600 else (line[:256], line[-256:]) for line in lines]

"""Time to first audio, warm and from a process per request: `python -m bench.voice_tts`. Exits 1 under the target.

The warm tool is timed as the chat page uses it: `sentences`, then `speak`, through a running broker. The process is
given the same first piece ready cut, checks no hash and passes no broker.
"""

import base64
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lever.net.admin_client import send_request
from lever.store.state_paths import StatePaths
from lever_tool_tts import voice_files
from tests.support.instance import find_free_port

TARGET_SPEEDUP = 4.0
ROUNDS = 3
REPLIES = (
    "I found **three** open orders. The oldest is from March.",
    "After checking the orders table, I found that two customers have not paid. Shall I write to them?",
    "The build failed because a test timed out while it waited for the database.\n```\nTimeoutError\n```",
    "Your branch is pushed and ready for review. See [the changes](https://example.com/pull/1).",
)
_ONE_SHOT_SCRIPT = """
import sys, pathlib
from lever.captool.models import need_extra
need_extra()
from lever_tool_tts.voice import Voice
sys.stdout.buffer.write(Voice(pathlib.Path(sys.argv[1])).synthesize_wav([sys.stdin.read()]))
"""


def measure_first_audio(admin: Path, voice: Path, reply: str) -> tuple[float, float]:
    started = time.perf_counter()
    first_sentence = send_request(admin, "sentences", {"text": reply})["sentences"][0]
    warm = base64.b64decode(send_request(admin, "speak", {"text": first_sentence})["audio"])
    warm_ended = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", _ONE_SHOT_SCRIPT, voice], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        if process.stdin is None or process.stdout is None:
            raise RuntimeError("the process has no pipes")
        with process.stdin:
            process.stdin.write(first_sentence.encode())
        cold = process.stdout.read(4)  # its exit is not timed
        ended = time.perf_counter()
        process.stdout.read()
    if not warm[:4] == cold == b"RIFF":
        sys.exit("one of the two gave no audio")
    return warm_ended - started, ended - warm_ended


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="lever-") as scratch, contextlib.ExitStack() as stack:
        root, lever = Path(scratch), [sys.executable, "-m", "lever"]
        voice = voice_files.fetch_voice(root / "models", voice_files.DEFAULT_VOICE)
        (root / "workspace").mkdir()
        tools = "[{name: tts, command: [lever-tool-tts, --models, models]}]"
        (root / "lever.yaml").write_text(f"name: bench\nbroker: {{jail_port: {find_free_port()}, tools: {tools}}}\n")
        stack.callback(subprocess.run, [*lever, "down"], cwd=root, stdout=subprocess.DEVNULL)
        subprocess.run([*lever, "up"], cwd=root, check=True, stdout=subprocess.DEVNULL)
        times = [
            measure_first_audio(StatePaths(root / ".lever-state").admin_socket, voice, reply)
            for reply in REPLIES * ROUNDS
        ]
    warm, cold = map(statistics.median, zip(*times, strict=True))
    print(f"First audio, median of {len(times)}: warm {warm:.3f} s, a process per request {cold:.3f} s")
    print(f"{cold / warm:.1f} times sooner; the target is {TARGET_SPEEDUP:g}")
    sys.exit(cold / warm < TARGET_SPEEDUP)


if __name__ == "__main__":
    main()

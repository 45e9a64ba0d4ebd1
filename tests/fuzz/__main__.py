"""`make fuzz`: run each target under atheris, in a separate process. The corpus is stored in .cache/fuzz."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from tests.fuzz.cases import CASES

CACHE_DIRECTORY = Path(".cache/fuzz")
MAX_INPUT_BYTES = 4096
INPUT_TIMEOUT_SECONDS = 10


def fuzz_target(name, duration_seconds):
    import atheris

    with atheris.instrument_imports(include=["lever", "lever_tool_github", "lever_tool_whisper"]):
        from tests.fuzz import targets

    corpus = CACHE_DIRECTORY / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, case in enumerate(CASES[name]):
        (corpus / f"seed-{number}").write_bytes(case)
    limits = [f"-max_total_time={duration_seconds}", f"-max_len={MAX_INPUT_BYTES}", f"-timeout={INPUT_TIMEOUT_SECONDS}"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={corpus}-", *limits], getattr(targets, f"check_{name}"))
    atheris.Fuzz()


def run_target_process(name, duration_seconds):
    command = [sys.executable, "-c", f"from tests.fuzz.__main__ import fuzz; fuzz({name!r}, {duration_seconds})"]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if run.returncode == 0:
        print(f"{name}: {re.search(r'Done ([0-9]+)', run.stdout)[1]} inputs, no failure", flush=True)
        return True
    print(
        f"{name}: FAILED",
        *(line for line in run.stdout.splitlines()[-30:] if not line.startswith(("#", "INFO", "WARNING", "0x"))),
        sep="\n  ",
    )
    if saved := re.search(r"Test unit written to (\S+)", run.stdout):
        print(f"  Fix it, and add this to tests/fuzz/cases.py: {Path(saved[1]).read_bytes()!r}", flush=True)
    return False


def main():
    parser = argparse.ArgumentParser(prog="make fuzz ARGS=", description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="for each target (default: 10)")
    parser.add_argument("targets", nargs="*", help=f"any of: {', '.join(CASES)} (default: all)")
    options = parser.parse_args()
    if unknown := set(options.targets) - CASES.keys():
        parser.error(f"no target {', '.join(sorted(unknown))}; there are {', '.join(CASES)}")
    if options.seconds < 1:
        parser.error("--seconds is 1 or more")
    return sum(not run_target_process(name, options.seconds) for name in options.targets or CASES)


if __name__ == "__main__":
    sys.exit(main())

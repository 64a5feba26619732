"""Fuzzes the parsers with atheris: `python -m tests.fuzz [--seconds N] [TARGET ...]`."""

import argparse
import itertools
import logging
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["device_plugin"]):
    from tests.fuzz.targets import TARGETS

HANG_SECONDS = 10  # For one input. The slowest target takes a tenth of a second.
# Values at which readers of numbers and of text tend to break.
WORDS = (b"-1", b"0x", b"9" * 20, b"1e999", b"\xef\xbb\xbf", b"\xc2\xb2", b"\\ud800", b"../")
NUMBERS = (b"-1", b"9" * 20, b"9" * 5000)  # Python's int() refuses the last.


def first_inputs(seeds):
    """Yield the seeds, also with one number out of range, which a slow target would take long to try."""
    for seed in seeds:
        yield seed
        for found in itertools.islice(re.finditer(rb"[0-9]+", seed), 30):
            yield from (seed[: found.start()] + number + seed[found.end() :] for number in NUMBERS)


def fuzz(name, seconds, folder):
    """libFuzzer ends the process, so each target has one of its own."""
    logging.disable()
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    corpus, scratch = folder / "corpus", folder / "scratch"
    corpus.mkdir()
    scratch.mkdir()
    target = TARGETS[name](scratch)
    for number, seed in enumerate(first_inputs(target.seeds)):
        (corpus / str(number)).write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in WORDS)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    options = {"max_total_time": seconds, "timeout": HANG_SECONDS, "max_len": 8192, "dict": folder / "words"}
    flags = [f"-{option}={value}" for option, value in options.items()]
    atheris.Setup([name, *flags, f"-artifact_prefix={folder}/", str(corpus)], target.run)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("targets", nargs="*", help=", ".join(TARGETS))
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - TARGETS.keys():
        parser.error(f"there is no target {unknown.pop()}. Choose from {', '.join(TARGETS)}")
    failed = False
    for name in arguments.targets or TARGETS:
        folder = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
        child = multiprocessing.get_context("fork").Process(
            target=fuzz, args=(name, arguments.seconds, folder)
        )
        child.start()
        child.join()
        log = (folder / "log").read_text(errors="replace")
        if child.exitcode:
            failed = True
            print(f"{log[-3000:]}\n{name}: FAILED. The input and the log are in {folder}", flush=True)
        else:
            runs, seconds = re.search(r"Done (\d+) runs in (\d+)", log).groups()
            print(f"{name}: {int(runs):,} inputs in {seconds} s, no fault", flush=True)
            shutil.rmtree(folder)
    return failed


if __name__ == "__main__":
    sys.exit(main())

"""How fast each format's text is extracted on one core, from the documents under a folder.

python benchmarks/readers.py FOLDER
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

from batchllm.inputs.documents.formats import SUFFIXES, UnreadableError, extract

LARGE_BYTES = 250_000
REPEATS = 3


def timed(data: bytes, suffix: str) -> tuple[float, int]:
    """The best of several times, which leaves imports out, and the length of the text."""
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        text = extract(data, suffix, "utf-8").text
        times.append(time.perf_counter() - start)
    return min(times), len(text)


def table_line(suffix: str, size: str, paths: list[Path]) -> str:
    files, megabytes, characters, seconds = 0, 0.0, 0, 0.0
    for path in paths:
        data = path.read_bytes()
        try:
            taken, length = timed(data, suffix)
        except UnreadableError:
            continue
        files += 1
        megabytes += len(data) / 1e6
        characters += length
        seconds += taken
    rates = [amount / seconds if files else 0 for amount in (files, megabytes, characters / 1e6)]
    figures = " | ".join(f"{rate:,.1f}" for rate in rates)
    return f"| {suffix} | {size} | {files} of {len(paths)} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    groups = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in SUFFIXES and path.is_file():
            groups[path.suffix.lower(), path.stat().st_size >= LARGE_BYTES].append(path)
    if not groups:
        parser.error(f"{folder} holds no documents ({', '.join(sorted(SUFFIXES))})")
    print(f"A large file has at least {LARGE_BYTES // 1000} kB.\n")
    print("| format | size | read | files/s | MB/s | million characters/s |")
    print("| --- | --- | --- | --- | --- | --- |")
    for (suffix, is_large), paths in sorted(groups.items()):
        print(table_line(suffix, "large" if is_large else "small", paths), flush=True)


if __name__ == "__main__":
    main()

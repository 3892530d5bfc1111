"""Measures the memory and the time that `load_data` needs for large files and for many shards. Linux only."""

import argparse
import csv
import json
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet

import rollwright as rw

_DRAWS = 20_000
_SHARDS = 1000


def write(folder: Path, count: int) -> list[Path]:
    """Rows shaped like GSM8K's, of random words, all different."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(5000)]
    rows = [
        {"question": " ".join(rng.choices(words, k=30)), "answer": " ".join(rng.choices(words, k=15)) + f"\n#### {n}"}
        for n in range(count)
    ]
    paths = lines, table, parquet = [folder / f"rows.{suffix}" for suffix in ("jsonl", "csv", "parquet")]
    with lines.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet)
    size = -(-count // _SHARDS)
    for start in range(0, count, size):
        shard = pyarrow.Table.from_pylist(rows[start : start + size])
        pyarrow.parquet.write_table(shard, folder / f"shard-{start // size:04}.parquet")
    return [*paths, folder / "shard-*.parquet"]


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(path: Path) -> None:
    """The peak is the whole process's, libraries included. What is kept is the growth of its heap. Time is CPU."""
    load_data = rw.load_data
    before, start = memory("RssAnon"), time.process_time()
    examples = load_data(path)
    loaded, peak, held = time.process_time(), memory("VmHWM"), memory("RssAnon") - before
    for index in random.Random(0).choices(range(len(examples)), k=_DRAWS):
        assert examples[index]["target"] == str(index)
    draw = (time.process_time() - loaded) / _DRAWS
    files = [file.stat().st_size for file in path.parent.glob(path.name)]
    sizes = " | ".join(f"{size / 1e6:.0f} MB" for size in (sum(files), peak, held))
    shards = f", in {len(files):,} files" if len(files) > 1 else ""
    print(f"| `{path.suffix}`{shards} | {sizes} | {loaded - start:.0f} s | {draw * 1e6:.0f} µs |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure)
        return
    print("| Format | File | Peak of the process | Kept afterwards | Loading | One random example |", flush=True)
    print("|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for path in write(Path(folder), options.rows):
            subprocess.run([sys.executable, __file__, "--measure", path], check=True)


if __name__ == "__main__":
    main()

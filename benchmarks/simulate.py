"""Runs the real control code and journal on virtual time, with random settings and faults, and checks each run.

python benchmarks/simulate.py --runs 10000
python benchmarks/simulate.py --seed 17
"""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from simulation.harness import Simulation


def check(seed: int) -> tuple[Counter[str], str | None]:
    simulation, failure = Simulation.of_seed(seed), None
    try:
        simulation.run()
    except Exception as error:
        failure = f"seed {seed}: {error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}"
    return simulation.counts + Counter({"start of the driver": len(simulation.lives)}), failure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay this seed alone, and print its trace")
    parser.add_argument("--processes", type=int, help="unset: one for each core")
    args = parser.parse_args()
    if args.seed is not None:
        simulation = Simulation.of_seed(args.seed)
        try:
            simulation.run()
        finally:
            print(simulation.trace())
        return 0
    counts, failures, began = Counter(), 0, time.monotonic()
    with ProcessPoolExecutor(args.processes) as pool:
        for seen, failure in pool.map(check, range(args.first, args.first + args.runs), chunksize=50):
            counts += seen
            if failure:
                failures += 1
                print(failure, flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:9,} {name}")
    seconds = f"{time.monotonic() - began:.0f} s ({sum(os.times()[:4]):.0f} s of CPU)"
    print(f"{args.runs:,} simulated runs in {seconds}: {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Runs the real control code and journal on virtual time, with random settings and faults, and checks each run.

python benchmarks/simulate.py --runs 10000
python benchmarks/simulate.py --seed 17
"""

import argparse
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from simulation.harness import Simulation


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay this seed alone, and print its trace")
    args = parser.parse_args()
    if args.seed is not None:
        simulation = Simulation.of_seed(args.seed)
        try:
            simulation.run()
        finally:
            print(simulation.trace())
        return 0
    counts, failures, began = Counter(), 0, time.monotonic()
    for seed in range(args.first, args.first + args.runs):
        simulation = Simulation.of_seed(seed)
        try:
            simulation.run()
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}", flush=True)
        counts += simulation.counts + Counter({"start of the driver": len(simulation.lives)})
    for name, count in sorted(counts.items()):
        print(f"{count:9,} {name}")
    seconds = f"{time.monotonic() - began:.0f} s ({time.process_time():.0f} s of CPU)"
    print(f"{args.runs:,} simulated runs in {seconds}: {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

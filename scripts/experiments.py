"""Run a list of experiments, and print their table. Run it again to go on after an interruption.

    python scripts/experiments.py scripts/small_protocol.yaml --data DATASETS --output output/small

Runs that would do the same burn-in share one.
"""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from ismt.cli.guard import guarded
from ismt.config_checks import require
from scripts.protocol.plan import read_plan
from scripts.protocol.summary import plot, table
from scripts.protocol.training import train_all


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="the folder that the plan's paths start from")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument(
        "--only", nargs="*", default=["*"], metavar="PATTERN", help="such as '*/ismt_plus/fold1'; none just prints"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="settings for every run")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, which share the cores and any GPU")
    parser.add_argument("--plot", action="store_true", help="draw the chosen runs' AP into OUTPUT/ap.png")
    args = parser.parse_args()
    require(args.jobs > 0, "--jobs must be at least 1.")
    plan = read_plan(args.plan, args.data.absolute(), args.output, args.set)
    for pattern in args.only:
        require(any(fnmatch(each.name, pattern) for each in plan), f"No run's DATA/METHOD/foldN matches {pattern}.")
    for experiment in plan:
        experiment.check_stored()
    chosen = [each for each in plan if any(fnmatch(each.name, pattern) for pattern in args.only)]
    status = train_all(chosen, plan, args.jobs)
    print(table(plan))
    if args.plot and any(experiment.finished for experiment in chosen):
        plot(chosen, args.output / "ap.png")
    return status


if __name__ == "__main__":
    sys.exit(guarded(main))

"""The commands that use a run: `ismt predict`, `labels`, `export` and `report`."""

import argparse
from pathlib import Path
from typing import Any


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("report", help="write one page on one or several runs")
    parser.set_defaults(handler=report)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: RUN/report.html, or ./report.html for several"
    )
    parser.add_argument("--table", action="store_true", help="print mean ± deviation over folds instead")


def report(args: argparse.Namespace) -> None:
    if args.table:
        from ismt.report.table import results_table

        print(results_table(args.runs))
        return
    from ismt.report.page import write_report

    output = args.output or (args.runs[0] if len(args.runs) == 1 else Path()) / "report.html"
    write_report(args.runs, output)
    print(f"Wrote {output}")

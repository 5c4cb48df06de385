"""The `ismt` command."""

import argparse
import sys
from collections.abc import Sequence

from ismt.cli import results, train
from ismt.cli.guard import guarded


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ismt", description="Train an object detector from a few labeled images and many unlabeled ones."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train.add_commands(commands)
    results.add_commands(commands)
    args = parser.parse_args(arguments)
    return guarded(args.handler, args)


if __name__ == "__main__":
    sys.exit(main())

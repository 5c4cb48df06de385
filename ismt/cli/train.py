"""`ismt train` and `ismt check`."""

import argparse
import re
from functools import partial
from pathlib import Path
from typing import Any

from ismt.cli.guard import guarded
from ismt.engine.launch import Place, launch
from ismt.engine.stopping import StopRequest
from ismt.errors import UserError

SETS = {"labeled": "DATASETS.TRAIN", "unlabeled": "DATASETS.UNLABELED", "test": "DATASETS.TEST"}
PATHS = {"image_root": "DATASETS.IMAGE_ROOT", "weights": "MODEL.WEIGHTS"}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train or evaluate a detector",
        description="Train a detector. Without --config-file, the recipe is chosen to suit the device and the data.",
    )
    parser.set_defaults(handler=train)
    data = parser.add_argument_group("data and output (shorthand for config keys; the first three may be repeated)")
    data.add_argument("--labeled", action="append", metavar="PATH", help="COCO JSON, Pascal VOC or YOLO labels")
    data.add_argument("--unlabeled", action="append", metavar="PATH", help="a folder of images, or a list of them")
    data.add_argument("--test", action="append", metavar="PATH", help="labels to judge by; else some are held out")
    data.add_argument("--image-root", metavar="FOLDER", help="where the images are, if not with their labels")
    data.add_argument("--weights", metavar="FILE", help="a model or run to start from, or to evaluate")
    data.add_argument("--output", metavar="RUN", help="the run's folder; default: ./output")
    parser.add_argument("--config-file", metavar="FILE", help="a YAML file, or a shipped one such as quickstart.yaml")
    parser.add_argument("--resume", action="store_true", help="continue the run in the output folder, if there is one")
    parser.add_argument("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS")
    parser.add_argument("--twin", action="store_true", help="also train without the unlabeled images, to compare")
    processes = parser.add_argument_group("several processes (not needed under torchrun or srun)")
    processes.add_argument("--num-gpus", type=int, default=1, metavar="N", help="processes on each machine")
    processes.add_argument("--num-machines", type=int, default=1, metavar="N")
    processes.add_argument("--machine-rank", type=int, default=0, metavar="K", help="this machine's number, from 0")
    processes.add_argument("--dist-url", default="auto", metavar="URL", help="tcp://FIRST_MACHINE:PORT")
    parser.add_argument("opts", nargs=argparse.REMAINDER, metavar="KEY VALUE", help="settings, which come last")

    parser = commands.add_parser("check", help="print the counts, classes and problems of datasets")
    parser.set_defaults(handler=check)
    parser.add_argument("paths", nargs="+", metavar="PATH")
    parser.add_argument(
        "--image-root", default="", metavar="FOLDER", help="where the images are, if not with their labels"
    )


def train(args: argparse.Namespace) -> int:
    refuse_stray_word(args.opts)
    stop = StopRequest()
    stop.listen()
    args.opts = shorthand(args) + args.opts
    work = partial(guarded, train_in_place, args, stop)
    return launch(work, stop, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def refuse_stray_word(words: list[str]) -> None:
    """The first word that no flag takes starts the KEY VALUE pairs, and hides the flags after it."""
    if words and not re.fullmatch(r"[A-Z][A-Z\d_]*(\.\w+)*", words[0]):
        raise UserError(
            f"{words[0]!r} is neither a flag's value nor a setting. Each path needs a flag of its own, and quotes if "
            "it has spaces. Settings come last, in capitals, as in: SOLVER.MAX_ITER 300"
        )


def shorthand(args: argparse.Namespace) -> list[str]:
    """The KEY VALUE pairs that the flags stand for."""
    given = vars(args)
    pairs = [(key, repr([anchored(path) for path in given[flag]])) for flag, key in SETS.items() if given[flag]]
    pairs += [(key, anchored(given[flag])) for flag, key in PATHS.items() if given[flag] is not None]
    pairs += [("OUTPUT_DIR", args.output)] if args.output else []
    return [word for pair in pairs for word in pair]


def anchored(name: str) -> str:
    """A path is made absolute, so that the saved config resumes from any directory."""
    return str(Path(name).absolute()) if name and Path(name).exists() else name


def train_in_place(args: argparse.Namespace, stop: StopRequest, place: Place) -> None:
    from ismt.engine.job import run_job

    run_job(args, stop, place)


def check(args: argparse.Namespace) -> int:
    from ismt.data.check import check

    text, fit = check(args.paths, args.image_root)
    print(text)
    return 0 if fit else 1

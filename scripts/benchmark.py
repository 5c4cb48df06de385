"""Time ISMT beside stock Detectron2, and print the table of docs/performance.md.

    python scripts/benchmark.py [--data COCO.json] [--only small r50 inference ...]

Each measurement has a process of its own, because ISMT tunes its process's allocator. Run nothing else meanwhile.
"""

import argparse
import logging
import multiprocessing
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from ismt.modeling.precision import fastest_precision
from scripts.benchmarks import datasets, ours, scale, stock, waits

CUDA = torch.cuda.is_available()
SMALL, PLUS, R50 = "small/ismt.yaml", "small/ismt_plus.yaml", "coco/ismt_10pct.yaml"
PRECISIONS = list(dict.fromkeys([fastest_precision(torch.device("cuda" if CUDA else "cpu")), "fp32"]))
Rows = Iterator[tuple[str, str, str, str]]


class Bench(NamedTuple):
    data: Path
    scratch: Path
    rounds: int


def prepare() -> None:
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)  # for the stock loaders' workers, as in a user's process


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=prepare) as process:
        return process.submit(work, *arguments).result()


def in_turns(rounds: int, *works: Callable[[], float]) -> list[float]:
    """Each work's median result. Taking turns spreads a machine's drift over all of them."""
    results = [[apart(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def steps(title: str, config: str, images: int, count: int, bench: Bench) -> Rows:
    works = [partial(ours.step_seconds, config, bench.data, images, count, precision) for precision in PRECISIONS]
    theirs, *times = in_turns(bench.rounds, partial(stock.step_seconds, config, bench.data, 2 * images, count), *works)
    for precision, time in zip(PRECISIONS, times, strict=True):
        yield (
            f"Step, {title}, {images}+{images}, {precision}",
            f"{theirs:.2f} s",
            f"{time:.2f} s",
            f"{time / theirs:.2f}",
        )


def plus(bench: Bench) -> Rows:
    works = [partial(ours.step_seconds, config, bench.data, 4, 30, "auto") for config in (SMALL, PLUS)]
    paper, ours_ = in_turns(bench.rounds, *works)
    yield "Step of ismt_plus, against ismt's", f"({paper:.2f} s)", f"{ours_:.2f} s", f"{ours_ / paper:.2f}"


def rates(rounds: int, theirs: Callable[[], float], tasks: dict[str, Callable[[], float]]) -> Rows:
    base, *measured = in_turns(rounds, theirs, *tasks.values())
    for title, rate in zip(tasks, measured, strict=True):
        yield title, f"{base:.2f} images/s", f"{rate:.2f} images/s", f"{rate / base:.2f}"


def inference(title: str, config: str, images: int, bench: Bench) -> Rows:
    theirs, evaluation, filling = (
        partial(work, config, bench.data, images)
        for work in (stock.inference_rate, ours.evaluation_rate, ours.filling_rate)
    )
    yield from rates(
        bench.rounds, theirs, {f"Evaluation, {title}": evaluation, f"Filling the memory, {title}": filling}
    )


def predict(bench: Bench) -> Rows:
    model = apart(ours.untrained_model, SMALL, bench.data, bench.scratch / "run")
    folders = {
        "the data's images": datasets.link_images(bench.data, bench.scratch / "links", 300),
        "12-megapixel photos": datasets.write_photos(bench.scratch / "photos", 24, 12.5, classes=1, boxes=3).parent,
    }
    for title, folder in folders.items():
        tasks: dict[str, Callable[[], float]] = {
            f"`{' '.join(['ismt predict', *flags])}`, {title}": partial(ours.predict_rate, model, folder, *flags)
            for flags in (["--no-pictures"], [])
        }
        yield from rates(bench.rounds, partial(stock.predictor_rate, SMALL, bench.data, folder), tasks)


def synchronisations(bench: Bench) -> Rows:
    theirs, count = apart(waits.of_stock_step, R50, bench.data, 16), apart(waits.of_our_step, R50, bench.data, 8)
    yield (
        f"Host synchronisations, R50-FPN, 8+8{'' if CUDA else ', counted on the CPU'}",
        str(theirs),
        str(count),
        f"{count / theirs:.2f}",
    )


def memory(bench: Bench) -> Rows:
    for config, images in product((SMALL, PLUS), (1000, 1_000_000)):
        seconds, megabytes = apart(scale.memory_step, config, images, bench.scratch)
        title = f"Memory work of a 4+4 step of {Path(config).stem}, {images:,} images stored"
        yield title, "", f"{seconds * 1000:.1f} ms, {megabytes:.0f} MB of RAM", ""


def start(bench: Bench) -> Rows:
    annotations = apart(datasets.write_large_annotations, bench.scratch / "large")
    for workers in (0, 4):
        seconds, megabytes = scale.start_up(annotations, workers, bench.scratch / f"start{workers}")
        yield (
            f"Command to first step, 118,000 images, {workers} workers",
            "",
            f"{seconds:.0f} s, {megabytes:.0f} MB of RAM",
            "",
        )


PARTS: dict[str, Callable[[Bench], Rows]] = {
    "small": partial(steps, "small detector", SMALL, 4, 30),
    "r50": partial(steps, "R50-FPN at 800 px", R50, 8 if CUDA else 1, 30 if CUDA else 3),
    "plus": plus,
    "inference": partial(inference, "small detector", SMALL, 300),
    "inference-r50": partial(inference, "R50-FPN", R50, 300 if CUDA else 4),
    "predict": predict,
    "synchronisations": synchronisations,
    "memory": memory,
    "start": start,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a COCO JSON beside its images; by default, generated ones")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=1, help="repeat each comparison, and take medians")
    generated = parser.add_argument_group("generated data")
    generated.add_argument("--classes", type=int, default=12)
    generated.add_argument("--boxes", type=int, default=8, help="for each image")
    generated.add_argument(
        "--scale", type=float, default=1, help="1 is 320 pixels on the long side; 12.5 is 12 megapixels"
    )
    args = parser.parse_args()
    device = torch.cuda.get_device_name() if CUDA else "CPU"
    print(f"{device}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    print(f"Stock Detectron2 runs in fp32. ISMT runs in {PRECISIONS[0]}, unless a row says otherwise.\n")
    print("| What | Stock | ISMT | ISMT / stock |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        data = args.data or datasets.write_photos(Path(scratch, "data"), 64, args.scale, args.classes, args.boxes)
        for part in args.only:
            for row in PARTS[part](Bench(data.absolute(), Path(scratch), args.rounds)):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()

"""Run a list of experiments one after another, and print their table. Run it again to go on after an interruption.

    python scripts/experiments.py scripts/small_protocol.yaml --data DATASETS --output output/small

Runs that would do the same burn-in share one.
"""

import argparse
import json
import statistics
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import yaml

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from ismt.cli.guard import guarded  # noqa: E402
from ismt.config_checks import require  # noqa: E402
from ismt.config_files import flatten, load_config  # noqa: E402
from ismt.engine.resuming import changes  # noqa: E402
from ismt.modeling.conventions import KEYS as CONVENTIONS  # noqa: E402
from ismt.storage.run_folder import RunFolder  # noqa: E402

# Settings that first matter when the burn-in is over.
LATER = (
    "ISMT.NAME", "ISMT.SUPERVISED_TWIN", "ISMT.SCORE_THRESHOLD", "ISMT.BOX_RATE", "ISMT.UNLABELED_WEIGHT",
    "ISMT.REGRESS_PSEUDO_BOXES", "ISMT.FUSION", "ISMT.CONSENSUS", "ISMT.TEACH_DOUBTS",
    "INPUT.UNLABELED_COLOR", "INPUT.MIXUP", "INPUT.VARY_TEACHER_VIEW", "DATASETS.UNLABELED",
    "SOLVER.UNLABELED_IMS_PER_BATCH",
)  # fmt: skip
# Settings that a run takes from its data, its weights or its machine.
FILLED_IN = (
    "OUTPUT_DIR", "MODEL.WEIGHTS", "MODEL.DEVICE", "MODEL.CLASS_NAMES", "MODEL.CATEGORY_IDS",
    "MODEL.ROI_HEADS.NUM_CLASSES", "DATASETS.TRAIN", "DATASETS.UNLABELED", "DATASETS.TEST", *CONVENTIONS,
)  # fmt: skip


class Experiment(NamedTuple):
    data: str
    method: str
    fold: int
    config: str
    settings: list[str]

    @property
    def name(self) -> str:
        return f"{self.data}/{self.method}/fold{self.fold}"

    def burn_in(self) -> str:
        """Equal for experiments whose burn-ins are."""
        return repr(
            [item for item in flatten(load_config(self.config, self.settings)) if not item[0].startswith(LATER)]
        )

    def check_finished(self, folder: RunFolder) -> None:
        """A run of an earlier recipe must not pass for this one."""
        cfg, stored = load_config(self.config, self.settings), (folder.path / "config.yaml").read_text(encoding="utf-8")
        changed = [key for key in changes(cfg, stored) if not key.startswith(FILLED_IN)]
        require(not changed, f"{folder.path} was run with another {', '.join(changed)}. Move it away.")


def read_plan(path: Path, datasets: Path, common: list[str]) -> list[Experiment]:
    plan = yaml.safe_load(path.read_text(encoding="utf-8"))
    experiments = []
    for data, row in plan["data"].items():
        sets = {
            f"DATASETS.{key.upper()}": [str(datasets / row[key])]
            for key in ("train", "unlabeled", "test")
            if key in row
        }
        for fold in row["folds"]:
            for method in row["methods"]:
                config, overrides = plan["methods"][method]
                settings = sets | {"DATASETS.LABELED_PERCENT": row["percent"], "DATASETS.FOLD": fold} | overrides
                words = [str(word) for pair in settings.items() for word in pair]
                experiments.append(Experiment(data, method, fold, config, common + words))
    return experiments


def run_all(experiments: list[Experiment], chosen: list[str], output: Path) -> int:
    burn_ins = {experiment.name: experiment.burn_in() for experiment in experiments}
    for experiment in experiments:
        folder = RunFolder(output / experiment.name)
        if folder.final.exists():
            experiment.check_finished(folder)
        if folder.final.exists() or not any(fnmatch(experiment.name, pattern) for pattern in chosen):
            continue
        alike = [RunFolder(output / name).burn_in for name, key in burn_ins.items() if key == burn_ins[experiment.name]]
        shared = [
            word for path in alike if path.exists() and path != folder.burn_in for word in ("--weights", str(path))
        ]
        command = [sys.executable, str(ROOT / "train_net.py"), "--resume", "--config-file", experiment.config]
        status = subprocess.call([*command, *shared[:2], "--output", str(folder.path), *experiment.settings])
        if status:
            return status
    return 0


def table(experiments: list[Experiment], output: Path) -> str:
    """A row for each data and method with a finished fold. The gain is over the method named METHOD_twin."""

    def ap(experiment: Experiment, stage: str) -> float | None:
        folder = RunFolder(output / experiment.name)
        return json.loads((folder.path / "results.json").read_text())[stage]["AP"] if folder.final.exists() else None

    def mean(runs: list[Experiment], stage: str) -> float | None:
        values = [value for run in runs if (value := ap(run, stage)) is not None]
        return statistics.fmean(values) if len(values) == len(runs) else None

    rows: dict[tuple[str, str], list[Experiment]] = {}
    for experiment in experiments:
        if ap(experiment, "final") is not None:
            rows.setdefault((experiment.data, experiment.method), []).append(experiment)
    lines = ["| Data | Method | Folds | Burn-in AP | Final AP | Above its twin |", "|---|---|---|---|---|---|"]
    for (data, method), runs in rows.items():
        final, twin = mean(runs, "final"), mean([run._replace(method=f"{method}_twin") for run in runs], "final")
        gain = "" if final is None or twin is None else f"{final - twin:+.1f}"
        folds = ", ".join(str(run.fold) for run in runs)
        lines.append(f"| {data} | {method} | {folds} | {mean(runs, 'burn_in'):.1f} | {final:.1f} | {gain} |")
    return "\n".join([*lines, "", f"{sum(map(len, rows.values()))} of {len(experiments)} runs have finished."])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="the folder that the plan's paths start from")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument(
        "--only", nargs="*", default=["*"], metavar="PATTERN", help="such as '*/ismt_plus/fold1'; none just prints"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="settings for every run")
    args = parser.parse_args()
    experiments = read_plan(args.plan, args.data.absolute(), args.set)
    status = run_all(experiments, args.only, args.output)
    print(table(experiments, args.output))
    return status


if __name__ == "__main__":
    sys.exit(guarded(main))

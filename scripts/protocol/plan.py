"""A plan's experiments, and which of them share a burn-in or a supervised twin."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ismt.config_checks import require
from ismt.config_files import flatten, load_config
from ismt.engine.resuming import changes
from ismt.modeling.conventions import KEYS as CONVENTIONS
from ismt.report.recipe import FREE_IN_A_TWIN, PSEUDO_LABEL_KEYS
from ismt.storage.run_folder import RunFolder

FREE_IN_A_BURN_IN = (*FREE_IN_A_TWIN, "INPUT.MIXUP", "INPUT.UNLABELED_COLOR", "SOLVER.UNLABELED_IMS_PER_BATCH")
# Settings that a run takes from its data, its weights or its machine.
FILLED_IN = (
    "OUTPUT_DIR", "MODEL.WEIGHTS", "MODEL.DEVICE", "MODEL.CLASS_NAMES", "MODEL.CATEGORY_IDS",
    "MODEL.ROI_HEADS.NUM_CLASSES", "DATASETS.TRAIN", "DATASETS.UNLABELED", "DATASETS.TEST", *CONVENTIONS,
)  # fmt: skip


@dataclass(frozen=True)
class Experiment:
    data: str
    method: str
    fold: int
    config: str
    settings: tuple[str, ...]
    output: Path

    @property
    def name(self) -> str:
        return f"{self.data}/{self.method}/fold{self.fold}"

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.output / self.name)

    @property
    def finished(self) -> bool:
        return self.folder.final.exists()

    @cached_property
    def cfg(self) -> CfgNode:
        return load_config(self.config, list(self.settings))

    def shares_burn_in(self, other: "Experiment") -> bool:
        return self._equal_but_for(FREE_IN_A_BURN_IN, other)

    def is_twin_of(self, other: "Experiment") -> bool:
        only_twin = self.cfg.ISMT.SUPERVISED_TWIN and not other.cfg.ISMT.SUPERVISED_TWIN
        return only_twin and self._equal_but_for(FREE_IN_A_TWIN, other)

    def check_stored(self) -> None:
        """Steps that were taken with another recipe must not pass for this one's."""
        if not self.folder.holds_run():
            return
        free: tuple[str, ...] = PSEUDO_LABEL_KEYS if self.cfg.ISMT.SUPERVISED_TWIN else ()
        if not self.finished and max(self.folder.steps(), default=0) < self.cfg.ISMT.BURN_IN_ITERS:
            free = FREE_IN_A_BURN_IN
        stored = (self.folder.path / "config.yaml").read_text(encoding="utf-8")
        changed = [key for key in changes(self.cfg, stored) if not key.startswith(FILLED_IN + free)]
        require(not changed, f"{self.folder.path} was run with another {', '.join(changed)}. Move it away.")

    @cached_property
    def _values(self) -> dict[str, Any]:
        return dict(flatten(self.cfg))

    def _equal_but_for(self, keys: tuple[str, ...], other: "Experiment") -> bool:
        return all(key in keys or value == other._values[key] for key, value in self._values.items())


def read_plan(path: Path, datasets: Path, output: Path, common: list[str]) -> list[Experiment]:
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
                experiments.append(Experiment(data, method, fold, config, (*common, *words), output))
    return experiments

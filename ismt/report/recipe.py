"""Which settings make two runs different experiments."""

from pathlib import PurePath

from ismt.report.run import Run
from ismt.storage.run_folder import RunFolder

# These tell repeats of an experiment apart, or suit it to a machine.
INCIDENTAL_KEYS = {
    "CUDNN_BENCHMARK",
    "DATALOADER.NUM_WORKERS",
    "DATASETS.FOLD",
    "DATASETS.IMAGE_ROOT",
    "DATASETS.LABELED_PERCENT",
    "ISMT.NAME",
    "ISMT.NUMBER_OUTPUT_DIR",
    "MODEL.DEVICE",
    "MODEL.PRECISION",
    "OUTPUT_DIR",
    "SEED",
    "SOLVER.CHECKPOINTS_KEPT",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.MICRO_BATCHES",
    "TEST.EVAL_PERIOD",
    "TEST.IMS_PER_BATCH",
    "VIS_PERIOD",
}
# Given the same labeled images, these change neither a burn-in nor a supervised twin.
PSEUDO_LABEL_KEYS = (
    "DATASETS.UNLABELED", "INPUT.VARY_TEACHER_VIEW", "ISMT.BOX_RATE", "ISMT.CONSENSUS", "ISMT.EMPTY_BELOW",
    "ISMT.FUSION", "ISMT.FUSION_IOU", "ISMT.REGRESS_PSEUDO_BOXES", "ISMT.SCORE_THRESHOLD", "ISMT.TEACH_DOUBTS",
    "ISMT.UNLABELED_WEIGHT",
)  # fmt: skip
# A run and its supervised twin may differ in these alone.
FREE_IN_A_TWIN = ("ISMT.NAME", "ISMT.SUPERVISED_TWIN", *PSEUDO_LABEL_KEYS)


def differing_keys(first: Run, second: Run) -> list[str]:
    """The config keys in which the runs' recipes differ."""
    keys = (first.config.keys() | second.config.keys()) - INCIDENTAL_KEYS
    if _starts_from_burn_in(first) or _starts_from_burn_in(second):
        keys.discard("MODEL.WEIGHTS")
    return sorted(key for key in keys if first.config.get(key) != second.config.get(key))


def _starts_from_burn_in(run: Run) -> bool:
    return PurePath(run.config["MODEL.WEIGHTS"]).name == RunFolder(run.folder).burn_in.name

# Table 1: a plain Faster R-CNN on the 100% that is labeled.
_BASE_: ismt_100pct.yaml
ISMT: {SUPERVISED_TWIN: true, HEADS: [FCROIHeads], DROPBLOCK_RATE: 0.0, EMA_DECAY: 0.0}
INPUT: {UNLABELED_COLOR: none}

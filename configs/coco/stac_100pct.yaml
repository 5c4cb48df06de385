# Table 1: STAC at 100%. One head learns from labels that are made once, after the burn-in.
_BASE_: ismt_100pct.yaml
ISMT: {FUSION: fixed, HEADS: [FCROIHeads], DROPBLOCK_RATE: 0.0, EMA_DECAY: 0.0}
INPUT: {UNLABELED_COLOR: strong}

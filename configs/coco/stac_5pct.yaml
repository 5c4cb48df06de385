# Table 1: STAC at 5%. One head learns from labels that are made once, after the burn-in.
_BASE_: ismt_5pct.yaml
ISMT: {FUSION: fixed, HEADS: [FCROIHeads], DROPBLOCK_RATE: 0.0, EMA_DECAY: 0.0}
INPUT: {UNLABELED_COLOR: strong}

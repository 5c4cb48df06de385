# Table 2: STAC. One head learns from labels that are made once, after the burn-in.
_BASE_: ismt_voc12_coco20.yaml
ISMT: {FUSION: fixed, HEADS: [FCROIHeads], DROPBLOCK_RATE: 0.0, EMA_DECAY: 0.0}
INPUT: {UNLABELED_COLOR: strong}

# Unbiased Teacher's recipe, with the budget and the optimizer of ismt_plus.
_BASE_: [ismt.yaml, ../base/soap.yaml]
INPUT: {LABELED_COLOR: half_strong, UNLABELED_COLOR: strong}
ISMT:
  HEADS: [FCROIHeads]
  DROPBLOCK_RATE: 0.0
  EMA_WHOLE_MODEL: true
  FUSION: latest
  SCORE_THRESHOLD: 0.7
  FOCAL_GAMMA: 1.5
  REGRESS_PSEUDO_BOXES: false

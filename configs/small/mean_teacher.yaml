# Unbiased Teacher's recipe, with the budget and the optimizer of ismt_plus.
_BASE_: [ismt.yaml, ../base/soap.yaml]
MODEL:
  RPN: {POSITIVE_FRACTION: 0.25}
INPUT: {LABELED_COLOR: half_strong, UNLABELED_COLOR: strong, VARY_TEACHER_VIEW: true}
ISMT:
  HEADS: [FCROIHeads]
  DROPBLOCK_RATE: 0.0
  EMA_WHOLE_MODEL: true
  FUSION: latest
  SCORE_THRESHOLD: 0.7
  FOCAL_GAMMA: 1.5
  REGRESS_PSEUDO_BOXES: false

# What ismt_plus changes in the paper's recipe, for any detector. See docs/method.md.
INPUT:
  LABELED_COLOR: strong
  UNLABELED_COLOR: strong
  SCALE_JITTER: [0.66, 1.5]
  MIXUP: 0.5
SOLVER:
  DECAY_SHARE: 0.25
ISMT:
  EMA_WHOLE_MODEL: true
  EMA_DECAY: 0.995
  FUSION: average
  SCORE_THRESHOLD: 0.3
  BOX_RATE: 0.8
  UNLABELED_WEIGHT: 1.0
  REGRESS_PSEUDO_BOXES: false
  DROPBLOCK_RATE: 0.0

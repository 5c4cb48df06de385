# What ismt_plus changes in the paper's recipe, for any detector. See docs/method.md.
MODEL:
  RPN: {IOU_THRESHOLDS: [0.3, 0.5], BBOX_REG_LOSS_WEIGHT: 2.0}
INPUT:
  LABELED_COLOR: jitter
  SCALE_JITTER: [0.66, 1.5]
  VARY_TEACHER_VIEW: true
  MIXUP: 0.5
SOLVER:
  DECAY_SHARE: 0.25
ISMT:
  RPN_LEARNS_IOU: true
  SHARE_REGRESSION: true
  EMA_WHOLE_MODEL: true
  EMA_DECAY: 0.995
  FUSION: average
  CONSENSUS: true
  SCORE_THRESHOLD: 0.3
  BOX_RATE: 0.8
  UNLABELED_WEIGHT: 1.0
  TEACH_DOUBTS: true
  DROPBLOCK_RATE: 0.0

# The optimizer of ismt_plus, and the start that it needs. See docs/method.md.
MODEL:
  FPN: {CALIBRATE: true}
SOLVER:
  OPTIMIZER: SOAP
  BASE_LR: 0.001
  BACKBONE_LR_FACTOR: 0.1
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 40
  CLIP_GRADIENTS: {ENABLED: true, CLIP_VALUE: 10.0}

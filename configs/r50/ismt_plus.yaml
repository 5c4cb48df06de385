# Our recipe on R50-FPN, with AdamW: the default for your own data on a GPU. Unmeasured at this scale.
_BASE_: [../base/r50.yaml, ../base/plus.yaml]
SOLVER:
  OPTIMIZER: AdamW
  BASE_LR: 0.0002
  BACKBONE_LR_FACTOR: 0.25
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 200
  CLIP_GRADIENTS: {ENABLED: true, CLIP_VALUE: 10.0}

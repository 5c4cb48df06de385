# The paper's detector: ResNet-50 and an FPN, at 800 pixels.
# The paper states no schedule. This is Unbiased Teacher's: 180,000 steps of SGD at a constant rate.
_BASE_: faster_rcnn.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50.tv_in1k
  RESNETS: {DEPTH: 50, OUT_FEATURES: [res2, res3, res4, res5]}
  FPN: {IN_FEATURES: [res2, res3, res4, res5]}
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS: {IN_FEATURES: [p2, p3, p4, p5]}
SOLVER:
  BASE_LR: 0.01
  IMS_PER_BATCH: 16
  UNLABELED_IMS_PER_BATCH: 16
  MAX_ITER: 180000
  CHECKPOINT_PERIOD: 2000
TEST:
  EVAL_PERIOD: 10000

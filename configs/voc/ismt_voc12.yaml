# Table 2: ISMT with VOC07 labeled and VOC12 unlabeled.
_BASE_: ../base/r50.yaml
DATASETS:
  TRAIN: [ismt_voc_2007_trainval]
  UNLABELED: [ismt_voc_2012_trainval]
  TEST: [ismt_voc_2007_test]
ISMT: {BURN_IN_ITERS: 30000}

# COCO 2017, under $DETECTRON2_DATASETS. See docs/data.md.
_BASE_: r50.yaml
DATASETS:
  TRAIN: [ismt_coco_2017_train]
  TEST: [ismt_coco_2017_val]

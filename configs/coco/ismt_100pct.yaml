# Table 1: ISMT with all of train2017 labeled, and unlabeled2017.
_BASE_: ../base/coco.yaml
DATASETS: {UNLABELED: [ismt_coco_2017_unlabeled]}
ISMT: {BURN_IN_ITERS: 90000}

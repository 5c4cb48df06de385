# Table 1: ISMT with 1% of train2017 labeled and the rest unlabeled.
_BASE_: ../base/coco.yaml
DATASETS: {LABELED_PERCENT: 1}
ISMT: {BURN_IN_ITERS: 5000}

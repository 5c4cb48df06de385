# Table 1: ISMT with 2% of train2017 labeled and the rest unlabeled.
_BASE_: ../base/coco.yaml
DATASETS: {LABELED_PERCENT: 2}
ISMT: {BURN_IN_ITERS: 8000}

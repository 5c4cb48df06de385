# Table 1: ISMT with 10% of train2017 labeled and the rest unlabeled.
_BASE_: ../base/coco.yaml
DATASETS: {LABELED_PERCENT: 10}
ISMT: {BURN_IN_ITERS: 20000}

# Table 2: a plain Faster R-CNN on VOC07.
_BASE_: ismt_voc12.yaml
DATASETS: {UNLABELED: []}
ISMT: {SUPERVISED_TWIN: true, HEADS: [FCROIHeads], DROPBLOCK_RATE: 0.0, EMA_DECAY: 0.0}

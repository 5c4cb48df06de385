# Table 2: ISMT with VOC07 labeled, and VOC12 and COCO's images of VOC classes unlabeled.
_BASE_: ismt_voc12.yaml
DATASETS: {UNLABELED: [ismt_voc_2012_trainval, ismt_coco_2017_voc20]}

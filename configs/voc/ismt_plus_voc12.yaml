# Our recipe with VOC07 labeled and VOC12 unlabeled. Unmeasured at this scale.
_BASE_: [ismt_voc12.yaml, ../base/plus.yaml]
ISMT: {EMA_DECAY: 0.999}

# Our recipe with 10% of train2017 labeled. Unmeasured at this scale.
_BASE_: [ismt_10pct.yaml, ../base/plus.yaml]
ISMT: {EMA_DECAY: 0.999}

# Table 3, without mean teachers: the students themselves make the labels.
_BASE_: ismt_1pct.yaml
ISMT: {EMA_DECAY: 0.0}

# Table 3, without interactive self-training: one head learns from its own teacher.
_BASE_: ismt_10pct.yaml
ISMT: {HEADS: [FCROIHeads]}

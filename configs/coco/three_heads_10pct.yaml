# Table 4, three ROI heads.
_BASE_: without_ist_10pct.yaml
ISMT: {HEADS: [FCROIHeads, ConvROIHeads, ResidualROIHeads]}

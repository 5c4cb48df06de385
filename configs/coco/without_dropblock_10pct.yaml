# Table 4, without DropBlock.
_BASE_: ismt_10pct.yaml
ISMT: {DROPBLOCK_RATE: 0.0}

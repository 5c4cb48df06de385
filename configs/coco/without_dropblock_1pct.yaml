# Table 4, without DropBlock.
_BASE_: ismt_1pct.yaml
ISMT: {DROPBLOCK_RATE: 0.0}

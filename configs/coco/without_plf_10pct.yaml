# Table 3, without pseudo-label fusion: only the latest detections are taught.
_BASE_: ismt_10pct.yaml
ISMT: {FUSION: latest}

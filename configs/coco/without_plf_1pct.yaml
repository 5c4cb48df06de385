# Table 3, without pseudo-label fusion: only the latest detections are taught.
_BASE_: ismt_1pct.yaml
ISMT: {FUSION: latest}

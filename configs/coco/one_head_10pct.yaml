# Table 4, one ROI head. The paper describes nothing that sets it apart from Table 3's "without IST".
_BASE_: without_ist_10pct.yaml

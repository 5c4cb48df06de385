# Our recipe on R50-FPN: the default for your own data on a GPU. Unmeasured at this scale.
_BASE_: [../base/r50.yaml, ../base/soap.yaml, ../base/plus.yaml]
SOLVER: {BASE_LR: 0.0005, WARMUP_ITERS: 200}

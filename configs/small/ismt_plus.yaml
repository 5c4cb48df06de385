# Our recipe on the small detector: the default for your own data on a CPU.
_BASE_: [../base/small.yaml, ../base/soap.yaml, ../base/plus.yaml]

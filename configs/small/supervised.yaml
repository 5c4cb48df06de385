# The supervised twin of ismt_plus: the same recipe and budget, spent on labeled images alone.
_BASE_: ismt_plus.yaml
ISMT: {SUPERVISED_TWIN: true}

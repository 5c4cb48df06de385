# The paper's method on the small detector. Name the data with --labeled, --unlabeled and --test.
_BASE_: ../base/small.yaml

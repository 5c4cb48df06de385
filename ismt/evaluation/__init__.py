"""Detection metrics, as the COCO and Pascal VOC benchmarks define them."""

"""Interactive Self-Training with Mean Teachers: semi-supervised object detection on Detectron2."""

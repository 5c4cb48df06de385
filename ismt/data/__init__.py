"""Datasets: their formats, splits, augmentation and loading."""

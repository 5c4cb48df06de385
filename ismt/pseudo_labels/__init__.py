"""Pseudo labels: their fusion, their memory, their selection and their quality.

Labels are float32 arrays (n, 6) of x0, y0, x1, y1, score and class, in the pixels of the original image.
"""

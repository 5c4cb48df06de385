import os

# Before PyTorch is imported. Tiny models gain nothing from threads, and several tests run two processes.
os.environ["OMP_NUM_THREADS"] = "1"

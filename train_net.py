#!/usr/bin/env python
"""Detectron2's usual entry point. It is the same as `ismt train`."""

import sys

from ismt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

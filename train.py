"""Train a preset: `python train.py --config psmnet_1gpu.yaml`, the same as `onecard train`."""

import sys

from onecard.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

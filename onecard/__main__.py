"""`python -m onecard`, the same as `onecard`."""

import sys

from onecard.cli import main

if __name__ == "__main__":
    sys.exit(main())

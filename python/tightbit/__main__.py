"""`python -m tightbit`."""

import sys

from tightbit.cli import main

if __name__ == "__main__":
    sys.exit(main())

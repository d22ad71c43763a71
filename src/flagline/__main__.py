"""`python -m flagline` is the `flagline` command."""

import sys

from flagline.launch.cli import main

if __name__ == "__main__":
    sys.exit(main())

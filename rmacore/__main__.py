"""``python -m rmacore``."""

import sys

from rmacore._cli import main

if __name__ == "__main__":
    sys.exit(main())

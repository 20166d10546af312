"""What the controller starts for each job. Users run ``rmacore conformance`` instead."""

import sys
from pathlib import Path

from rmacore._conformance.ranks import start

if __name__ == "__main__":
    start(Path(sys.argv[1]))

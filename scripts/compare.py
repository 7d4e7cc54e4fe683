"""`minilora compare`, from a checkout. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from minilora.cli import main

    sys.exit(main(["compare", *sys.argv[1:]]))

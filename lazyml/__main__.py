"""`python -m lazyml` is the `lazyml` command."""

import sys

from lazyml.cli import main

if __name__ == "__main__":
    sys.exit(main())

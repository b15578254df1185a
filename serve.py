"""Start the server: the same as `jaxserve serve`."""

import sys

from jaxserve.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))

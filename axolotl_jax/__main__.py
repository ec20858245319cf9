"""Runs the `axolotl` command as `python -m axolotl_jax`."""

import sys

from axolotl_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())

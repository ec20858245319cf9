"""One module for each subcommand of `axolotl`. See `axolotl_jax.cli` for the interface."""

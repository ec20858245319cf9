"""Rewrite a dataset of an earlier release in the current format, which loads faster.

Earlier formats also open as they are. Runs resume on the upgraded dataset with the same samples. It needs free disk
space of the dataset's size, and resumes automatically.

example:
  axolotl upgrade dataset
"""

from argparse import ArgumentParser, Namespace
from functools import partial

from axolotl_jax.cli.arguments import add_dataset_argument
from axolotl_jax.cli.reports import CommandOutput


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl upgrade` to `parser`."""
    add_dataset_argument(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Upgrades the dataset with one thread per core, and returns its previous and its current format version."""
    from axolotl_jax.data_pipeline.dataset import FORMAT_VERSION
    from axolotl_jax.data_pipeline.executors import execute_on_threads
    from axolotl_jax.data_pipeline.upgrade import upgrade_dataset
    from axolotl_jax.geometry.platform_dispatch import CPU_CORE_COUNT

    previous_version = upgrade_dataset(arguments.dataset, partial(execute_on_threads, thread_count=CPU_CORE_COUNT))
    status = "already in" if previous_version == FORMAT_VERSION else f"upgraded from format {previous_version} to"
    return CommandOutput(
        {"previous_format_version": previous_version, "format_version": FORMAT_VERSION},
        f"{arguments.dataset}: {status} format {FORMAT_VERSION}",
    )

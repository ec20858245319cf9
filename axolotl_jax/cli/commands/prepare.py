"""Build a training dataset from a directory or archive of meshes.

Meshes must be +Y up. Directories rendered by the TRELLIS or Hunyuan3D tools are imported with their images.
A rerun adds new and changed objects, reuses the others, and removes none without --replace.

example:
  axolotl prepare meshes/ -o dataset --config nano
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from axolotl_jax.cli.arguments import add_config_argument, add_output_argument, add_worker_arguments, configure_workers
from axolotl_jax.cli.reports import CommandOutput, format_skipped_files


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl prepare` to `parser`."""
    parser.add_argument("source", type=Path, metavar="SOURCE", help="directory, or zip or tar archive, of meshes")
    add_output_argument(parser, "DATASET", "output dataset directory")
    add_config_argument(parser)
    parser.add_argument(
        "--replace",
        action="store_true",
        help="remove objects that SOURCE no longer provides, and allow other record sizes or another autoencoder",
    )
    parser.add_argument(
        "--include-test-sets",
        action="store_true",
        help="also prepare objects of Toys4K and OmniObject3D in a mixed source",
    )
    add_worker_arguments(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Prepares the dataset, caches its latents if the config names an autoencoder, and returns the object counts."""
    from axolotl_jax.configs import load_config
    from axolotl_jax.data_pipeline.encode import EncodeOptions, encode_dataset
    from axolotl_jax.data_pipeline.prepare import prepare_dataset
    from axolotl_jax.data_pipeline.store import STAGING_DIRECTORY_NAME
    from axolotl_jax.training.config import TrainConfig
    from axolotl_jax.training.data import load_autoencoder

    config = load_config(TrainConfig, arguments.config, arguments.overrides)
    autoencoder = load_autoencoder(config) if config.autoencoder and config.cache_latents else None
    limits, executor = configure_workers(arguments, arguments.output / STAGING_DIRECTORY_NAME)
    report = prepare_dataset(
        arguments.source,
        arguments.output,
        config.prepare,
        arguments.replace,
        limits,
        executor,
        arguments.include_test_sets,
    )
    if autoencoder:
        encode_dataset(arguments.output, autoencoder, arguments.replace, EncodeOptions(None, arguments.workers))

    messages = format_skipped_files(report.skipped)
    if report.missing_textures:
        first_file, *other_files = report.missing_textures
        others_text = f" and {len(other_files):,} more" if other_files else ""
        messages.append(f"Flagged missing_texture: {first_file}{others_text}")
    if report.retained:
        messages.append(
            f"Kept the records of {len(report.retained):,} file(s) that are now missing or unusable, such as "
            f"{report.retained[0]}; --replace removes them"
        )
    messages.append(
        f"{arguments.output}: {report.prepared} prepared, {report.reused} reused, {report.removed} removed, "
        f"{len(report.skipped)} skipped"
    )
    return CommandOutput(asdict(report), "\n".join(messages))

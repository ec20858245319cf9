"""Augment a small mesh collection with stretched copies, merged copies and smooth procedural shapes.

Write the output to a subdirectory of the collection, so that `prepare` includes it. Objects in the config's
validation split are not copied.

example:
  axolotl widen meshes/ -o meshes/widened --config nano --count 750
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from axolotl_jax.cli.argument_types import make_int_parser
from axolotl_jax.cli.arguments import add_config_argument, add_output_argument, add_seed_argument
from axolotl_jax.cli.reports import CommandOutput


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl widen` to `parser`."""
    parser.add_argument("source", type=Path, metavar="SOURCE", help="directory or archive of meshes")
    add_output_argument(parser, "DIR", "output directory")
    add_config_argument(parser)
    parser.add_argument(
        "--count",
        type=make_int_parser(1, 1_000_000),
        default=750,
        metavar="N",
        help="number of meshes to generate (default: 750)",
    )
    add_seed_argument(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Writes the synthetic meshes, and returns their count by type."""
    from axolotl_jax.configs import load_config
    from axolotl_jax.data_pipeline.synthetic_meshes import write_synthetic_meshes
    from axolotl_jax.training.config import TrainConfig

    config = load_config(TrainConfig, arguments.config, arguments.overrides)
    counts_by_type = write_synthetic_meshes(
        arguments.source, arguments.output, arguments.count, config.prepare.validation_share, arguments.seed
    )
    counts_text = ", ".join(f"{count} {mesh_type}" for mesh_type, count in counts_by_type.items())
    return CommandOutput({"kinds": counts_by_type}, f"Wrote {arguments.output}: {counts_text}")

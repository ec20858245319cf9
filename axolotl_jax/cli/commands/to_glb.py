"""Convert .blend, FBX, Collada, Alembic and USD files to GLB, using an installed Blender.

Each output keeps the relative path of its input, with .glb appended. A rerun converts only the missing files.

example:
  axolotl to-glb toys4k_blend_files.zip -o toys4k
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from axolotl_jax.cli.arguments import add_output_argument, add_worker_arguments, configure_workers
from axolotl_jax.cli.reports import CommandOutput, format_skipped_files


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl to-glb` to `parser`."""
    parser.add_argument("source", type=Path, metavar="SOURCE", help="input file, directory, or zip or tar archive")
    add_output_argument(parser, "DIR", "output directory")
    parser.add_argument(
        "--blender", default="blender", metavar="PROGRAM", help="Blender executable (default: blender, from PATH)"
    )
    add_worker_arguments(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Converts the files, and returns the converted and reused counts and the skipped files."""
    from axolotl_jax.data_pipeline.blender import CONVERSION_DIRECTORY_NAME, convert_to_glb

    limits, executor = configure_workers(arguments, arguments.output / CONVERSION_DIRECTORY_NAME)
    report = convert_to_glb(arguments.source, arguments.output, arguments.blender, limits, executor)
    messages = [
        *format_skipped_files(report.skipped),
        f"{arguments.output}: {report.converted} converted, {report.reused} reused, {len(report.skipped)} skipped",
    ]
    return CommandOutput(asdict(report), "\n".join(messages))

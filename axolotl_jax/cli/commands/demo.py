"""Complete a built-in object from occluded views, and write the mesh and a comparison figure.

example:
  axolotl demo -o axolotl-demo
"""

import sys
from argparse import ArgumentParser, Namespace

from axolotl_jax.cli.arguments import add_model_argument, add_output_argument, add_seed_argument
from axolotl_jax.cli.reports import CommandOutput


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl demo` to `parser`."""
    help_text = "output directory for completion.glb and completion.png (default: axolotl-demo)"
    add_output_argument(parser, "DIR", help_text, default="axolotl-demo")
    add_model_argument(parser)
    add_seed_argument(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Runs the demo, and returns its metrics and output paths."""
    print("Completing a partially occluded axolotl. The first run is slower because it compiles.", file=sys.stderr)
    from axolotl_jax.apps.demo import FIGURE_FILE_NAME, MESH_FILE_NAME, run_demo
    from axolotl_jax.completion.model import load

    metrics = run_demo(load(arguments.model), arguments.output, arguments.seed)
    mesh_path = arguments.output / MESH_FILE_NAME
    figure_path = arguments.output / FIGURE_FILE_NAME
    messages = [
        f"F-score {metrics['f_score']:.3f} (observed points only: {metrics['observed_points_f_score']:.3f})",
        f"Wrote {mesh_path} and {figure_path}",
    ]
    return CommandOutput({**metrics, "mesh": str(mesh_path), "picture": str(figure_path)}, "\n".join(messages))

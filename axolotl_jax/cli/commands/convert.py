"""Convert a released PyTorch checkpoint to a model directory. Does not require PyTorch.

SOURCE is a directory or file of Hunyuan3D-2.1, Hunyuan3D-Omni, VecSetX or DINOv2, or a name to download.
The Hunyuan3D licenses grant no rights in the European Union, the United Kingdom or South Korea.

example:
  axolotl convert tencent/Hunyuan3D-2.1 -o hunyuan
"""

import math
from argparse import ArgumentParser, Namespace

from axolotl_jax.cli.arguments import add_dino_argument, add_output_argument
from axolotl_jax.cli.reports import CommandOutput


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl convert` to `parser`."""
    parser.add_argument("source", metavar="SOURCE", help="checkpoint directory or file, or Hugging Face Hub name")
    add_output_argument(parser, "MODEL", "output model directory")
    add_dino_argument(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Writes the model directory, and returns its parameter counts, license and provenance."""
    import jax

    from axolotl_jax.weights.convert import convert_checkpoint

    weights = convert_checkpoint(arguments.source, arguments.output, arguments.dino)
    parameter_counts = {
        network_name: sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
        for network_name, params in weights.params.items()
    }
    report = {"model": str(arguments.output), "parameters": parameter_counts, "licence": weights.license.name}
    messages = [f"{network_name:12} {count:>14,} parameters" for network_name, count in parameter_counts.items()]
    messages.append(f"Wrote {arguments.output}. License: {weights.license.name}")
    return CommandOutput(report | weights.provenance, "\n".join(messages))

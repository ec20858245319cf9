"""Score a mesh against the ground truth: F-score, Chamfer distance and voxel IoU.

Both meshes are normalized by the transform that maps TRUTH to [-1, 1].

example:
  axolotl score completion.glb truth.glb --no-icp
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from axolotl_jax.cli.reports import CommandOutput


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl score` to `parser`."""
    parser.add_argument("prediction", type=Path, metavar="PREDICTION", help="predicted mesh file")
    parser.add_argument("truth", type=Path, metavar="TRUTH", help="ground-truth mesh file")
    parser.add_argument("--no-icp", dest="icp", action="store_false", help="skip the ICP alignment of the prediction")
    parser.add_argument(
        "--own-boxes",
        action="store_true",
        help="normalize each mesh by its own bounding box, for methods that predict in a canonical frame",
    )


def run_command(arguments: Namespace) -> CommandOutput:
    """Returns the metrics of the prediction."""
    from axolotl_jax.eval import score

    metrics = score(arguments.prediction, arguments.truth, arguments.icp, own_boxes=arguments.own_boxes)
    return CommandOutput(metrics, "\n".join(f"{name:18} {value:.4f}" for name, value in metrics.items()))

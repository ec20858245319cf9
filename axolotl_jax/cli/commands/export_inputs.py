"""Export the inputs of an evaluation as files, to run an external method on them.

Each case is a directory SCENARIO/OBJECT with images, masks, depth maps, cameras and points; cases.json lists the
cases. Save the method's meshes as SCENARIO/OBJECT.glb, and score them with `axolotl evaluate --predictions`.

example:
  axolotl export-inputs meshes/ -o inputs --config table1
"""

from argparse import ArgumentParser, Namespace

from axolotl_jax.cli.arguments import add_eval_set_arguments, add_output_argument
from axolotl_jax.cli.reports import CommandOutput, format_skipped_files


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl export-inputs` to `parser`."""
    add_eval_set_arguments(parser)
    add_output_argument(parser, "DIR", "output directory")


def run_command(arguments: Namespace) -> CommandOutput:
    """Writes the cases, and returns their count and the skipped files."""
    from axolotl_jax.configs import load_config
    from axolotl_jax.eval.cases import DepthPredictor
    from axolotl_jax.eval.config import SweepConfig
    from axolotl_jax.eval.datasets import open_eval_set
    from axolotl_jax.eval.export_inputs import CASE_INDEX_NAME, export_inputs

    config = load_config(SweepConfig, arguments.config, arguments.overrides)
    with open_eval_set(arguments.meshes, arguments.labels) as test_set:
        depth_predictor = None
        if arguments.depth:
            depth_predictor = DepthPredictor.from_source(arguments.depth, config, test_set.objects)
        case_index = export_inputs(test_set, config, depth_predictor, arguments.output)
    messages = format_skipped_files(case_index["skipped"])
    if not depth_predictor and any(scenario.predicted_depth for scenario in config.scenarios.values()):
        messages.append("Cases with predicted depth contain only their views. Predict the depth and rerun with --depth")
    case_count = len(case_index["cases"])
    messages.append(f"Wrote {case_count} cases, listed in {arguments.output / CASE_INDEX_NAME}")
    return CommandOutput({"cases": case_count, "skipped": case_index["skipped"]}, "\n".join(messages))

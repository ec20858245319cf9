"""Visualize training samples, as in Figure 3 of the paper.

Each row is one sample: the object, the conditioning points and the views. Masked patches are tinted.

example:
  axolotl preview dataset --config paper -o samples.png
"""

from argparse import ArgumentParser, Namespace

from axolotl_jax.cli.argument_types import IMAGE_OUTPUT_SUFFIXES, make_int_parser
from axolotl_jax.cli.arguments import add_config_argument, add_dataset_argument, add_output_argument, add_seed_argument
from axolotl_jax.cli.reports import CommandOutput
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import write_file_atomically


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl preview` to `parser`."""
    add_dataset_argument(parser)
    add_output_argument(parser, "PNG", "output figure (default: preview.png)", default="preview.png")
    add_config_argument(parser)
    parser.add_argument(
        "--samples", type=make_int_parser(1, 64), default=9, metavar="N", help="number of samples (default: 9)"
    )
    add_seed_argument(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Writes the figure, and returns its path and the file and regime of each sample."""
    from axolotl_jax.configs import load_config
    from axolotl_jax.data_pipeline.dataset import Dataset
    from axolotl_jax.data_pipeline.loader import sample_training_examples
    from axolotl_jax.training.config import TrainConfig
    from axolotl_jax.visualization.training_samples import TrainingSample, render_training_samples

    if arguments.output.suffix.lower() not in IMAGE_OUTPUT_SUFFIXES:
        raise InputError(f"--output must end in .png or .jpg, got {arguments.output}")
    config = load_config(TrainConfig, arguments.config, arguments.overrides)
    dataset = Dataset.open(arguments.dataset)
    examples = sample_training_examples(
        dataset, config.regimes, config.model.conditioner, arguments.samples, arguments.seed
    )
    with write_file_atomically(arguments.output) as temporary_path:
        render_training_samples([TrainingSample(*example) for example in examples]).save(temporary_path)
    samples = [{"file": example.name, "regime": example.regime} for example in examples]
    return CommandOutput({"picture": str(arguments.output), "samples": samples}, f"Wrote {arguments.output}")

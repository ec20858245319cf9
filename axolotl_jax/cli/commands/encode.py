"""Encode a dataset with an autoencoder, and cache the latents for training the flow model.

Uses every device, and resumes automatically. Each object's reconstruction score is stored in the manifest as
round_trip.

example:
  axolotl encode dataset --model nano
"""

from argparse import ArgumentParser, Namespace

from axolotl_jax.cli.argument_types import make_int_parser
from axolotl_jax.cli.arguments import add_dataset_argument, add_distributed_arguments, maybe_initialize_distributed
from axolotl_jax.cli.reports import CommandOutput


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl encode` to `parser`."""
    add_dataset_argument(parser)
    parser.add_argument("--model", required=True, help="name or directory of the model that provides the autoencoder")
    parser.add_argument("--replace", action="store_true", help="discard the cached latents of another autoencoder")
    parser.add_argument(
        "--batch-size",
        type=make_int_parser(1, 4096),
        metavar="N",
        help="objects per device (default: 8 on an accelerator, 1 on a CPU)",
    )
    parser.add_argument(
        "--workers",
        type=make_int_parser(0, 4096),
        metavar="N",
        help="maximum number of worker processes that read the dataset (default: one per CPU core, up to 8 per device)",
    )
    add_distributed_arguments(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Updates the latent cache, and returns the number of objects that were encoded."""
    maybe_initialize_distributed(arguments)
    from axolotl_jax.data_pipeline.encode import EncodeOptions, encode_dataset
    from axolotl_jax.weights.registry import load_weights

    options = EncodeOptions(arguments.batch_size, arguments.workers)
    encoded_count = encode_dataset(arguments.dataset, load_weights(arguments.model, "vae"), arguments.replace, options)
    status = f"{encoded_count} objects encoded" if encoded_count else "already encoded"
    return CommandOutput({"encoded": encoded_count}, f"{arguments.dataset}: {status}")

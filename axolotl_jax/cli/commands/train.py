"""Train the flow model or the autoencoder.

Uses every device. Rerun the same command to resume. On SIGTERM, it saves a checkpoint and exits with status 143.

example:
  axolotl train --config tiny --config.dataset=dataset --config.steps=100 --workdir run
  axolotl train --config tiny --config.dataset=dataset --resume-from run --step 80 --config.steps=120 --workdir branch
"""

import signal
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from axolotl_jax.cli.arguments import add_config_argument, add_distributed_arguments, maybe_initialize_distributed
from axolotl_jax.cli.reports import CommandOutput


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl train` to `parser`."""
    add_config_argument(parser)
    parser.add_argument(
        "--workdir", required=True, metavar="DIR", help="directory or gs:// URL for checkpoints and logs"
    )
    parser.add_argument(
        "--resume-from", metavar="RUN", help="branch from another run, with its optimizer state and data position"
    )
    parser.add_argument("--step", metavar="N", help="step of --resume-from: a number or `best` (default: the latest)")
    add_distributed_arguments(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Starts or resumes the run, and returns the fields of its `TrainResult`."""
    from axolotl_jax.configs import load_config
    from axolotl_jax.training.config import TrainConfig
    from axolotl_jax.training.data import check_prepare_overrides
    from axolotl_jax.training.loop import train
    from axolotl_jax.weights.run_directory import parse_step_selector

    config = load_config(TrainConfig, arguments.config, arguments.overrides)
    maybe_initialize_distributed(arguments)
    check_prepare_overrides(config, arguments.overrides)
    step = parse_step_selector(arguments.step) if arguments.step else None
    result = train(config, arguments.workdir, arguments.resume_from, step)
    details = [f"at step {result.step}"]
    if result.loss is not None:
        details.append(f"loss {result.loss:.4f}")
    if result.step == result.resumed_from:
        details.append("no steps remaining")
    if result.stopped:
        details.append("stopped and saved")
    exit_status = 128 + signal.SIGTERM if result.stopped else 0  # A nonzero status makes a scheduler restart the run.
    return CommandOutput(asdict(result), f"{arguments.workdir}: {', '.join(details)}", exit_status)

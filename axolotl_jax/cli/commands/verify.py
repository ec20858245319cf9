"""Verify that a released checkpoint converts and produces correct shapes, and print PASS or FAIL.

Converts SOURCE unless it is already a model, reconstructs a built-in mesh with the autoencoder, and generates
that mesh from one view. The exit status is 1 if a check fails.

example:
  axolotl verify Hunyuan3D-2.1/ -o verification
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from axolotl_jax.cli.arguments import add_dino_argument, add_output_argument, add_sampling_arguments, load_model
from axolotl_jax.cli.reports import CommandOutput
from axolotl_jax.filesystem import check_output_directory


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl verify` to `parser`."""
    parser.add_argument(
        "source", metavar="SOURCE", help="any source of `axolotl convert`, or a model name or directory"
    )
    help_text = "output directory for the meshes and the converted model (default: verification)"
    add_output_argument(parser, "DIR", help_text, default="verification")
    add_dino_argument(parser)
    add_sampling_arguments(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Runs the checks, and returns whether all passed, with the F-score and threshold of each."""
    from axolotl_jax.apps.verification import OUTPUT_TYPE, verify_model
    from axolotl_jax.weights.convert import convert_checkpoint
    from axolotl_jax.weights.model_directory import is_model_directory
    from axolotl_jax.weights.registry import list_model_names

    check_output_directory(arguments.output, OUTPUT_TYPE)
    name_or_path = arguments.source
    if name_or_path not in list_model_names() and not is_model_directory(Path(name_or_path)):
        name_or_path = arguments.output / "model"
        convert_checkpoint(arguments.source, name_or_path, arguments.dino)
    checks = verify_model(load_model(arguments, name_or_path), arguments.output)
    all_passed = all(check.passed for check in checks.values())
    report = {"passed": all_passed, **{name: check._asdict() for name, check in checks.items()}}
    messages = [f"{name}: F-score {check.f_score:.3f} (minimum: {check.needed})" for name, check in checks.items()]
    messages.append(f"Wrote the meshes to {arguments.output}")
    messages.append("PASS" if all_passed else "FAIL")
    return CommandOutput(report, "\n".join(messages), exit_status=0 if all_passed else 1)

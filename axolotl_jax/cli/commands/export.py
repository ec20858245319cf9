"""Export a checkpoint of a training run as a model directory, with a model card.

LoRA adapters are merged into the weights. If the output ends in .safetensors, only the DiT is written, with
Hunyuan3D's tensor names.

example:
  axolotl export run -o model
  axolotl export run --step best -o model
"""

from argparse import ArgumentParser, Namespace

from axolotl_jax.cli.arguments import add_output_argument
from axolotl_jax.cli.reports import CommandOutput
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import parse_path


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl export` to `parser`."""
    parser.add_argument("source", metavar="WORKDIR", help="workdir of a training run, or a model directory")
    add_output_argument(parser, "MODEL", "output model directory or .safetensors file")
    parser.add_argument(
        "--dtype", choices=["float32", "float16"], help="storage precision of the weights (default: unchanged)"
    )
    parser.add_argument("--step", metavar="N", help="a kept step, or `best` by validation (default: the latest)")
    parser.add_argument("--no-ema", action="store_true", help="export the latest weights instead of their EMA")


def run_command(arguments: Namespace) -> CommandOutput:
    """Writes the model, and returns its path, training step and license."""
    from axolotl_jax.weights.convert import write_upstream_dit
    from axolotl_jax.weights.model_directory import is_model_directory, read_weights, write_weights
    from axolotl_jax.weights.run_directory import export_weights, parse_step_selector

    source_directory = parse_path(arguments.source)
    output_path = arguments.output
    if source_directory.resolve() == output_path.resolve():
        raise InputError(f"--output {output_path} is the source directory; choose another output path")
    if is_model_directory(source_directory):
        if arguments.step:
            raise InputError(
                "applies only to a work directory, and this is a model", path=source_directory, parameter="step"
            )
        weights = read_weights(source_directory)
    else:
        selector = parse_step_selector(arguments.step) if arguments.step else None
        weights = export_weights(source_directory, use_ema=not arguments.no_ema, step=selector)
    if output_path.suffix.lower() == ".safetensors":
        write_upstream_dit(output_path, weights, arguments.dtype)
    else:
        write_weights(output_path, weights, arguments.dtype)
    step = weights.provenance.get("steps")
    step_text = f" from step {step}" if step else ""
    report = {"model": str(output_path), "step": step, "licence": weights.license.name}
    return CommandOutput(report, f"Wrote {output_path}{step_text}. License: {weights.license.name}")

"""Evaluate methods on a test set: render occluded views of each mesh, complete them and score the result.

Writes results.csv, summary.json, report.html, and the paper's tables in Markdown and LaTeX. Uses every device and
resumes automatically. With several methods, each gets a subdirectory and is compared with the first.

example:
  axolotl evaluate meshes/ -o results --model nano --baseline poisson --config table1
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from axolotl_jax.cli.argument_types import parse_local_path
from axolotl_jax.cli.arguments import (
    add_distributed_arguments,
    add_eval_set_arguments,
    add_output_argument,
    maybe_initialize_distributed,
)
from axolotl_jax.cli.reports import MAX_LISTED_FILE_COUNT, CommandOutput, format_comparison, format_skipped_files

MAX_LISTED_CAUSE_COUNT = 3


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl evaluate` to `parser`."""
    add_eval_set_arguments(parser)
    add_output_argument(parser, "DIR", "output directory")
    parser.add_argument("--replace", action="store_true", help="recompute existing results whose settings differ")
    group = parser.add_argument_group("methods (each flag may be repeated; default: --model nano)")
    for method_type, metavar, help_text in (
        ("model", "MODEL", "model name, model directory, or work directory as RUN[@STEP]"),
        ("run", "RUN", "every kept step of a training run, with a plot of the score against the step"),
        ("baseline", "NAME", "geometric baseline, such as poisson or hull"),
        ("predictions", "DIR", "meshes of an external method, as SCENARIO/OBJECT.glb; see `axolotl export-inputs`"),
    ):
        group.add_argument(
            f"--{method_type}",
            dest="methods",
            action="append",
            type=partial(_tag_with_method_type, method_type),
            metavar=metavar,
            help=help_text,
        )
    group.add_argument(
        "--completed-views",
        type=parse_local_path,
        metavar="DIR",
        help="for single-image models: each case's best view with its occlusions inpainted, as SCENARIO/OBJECT.png",
    )
    add_distributed_arguments(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Evaluates each method, and returns its summary or, for several methods, their comparison."""
    maybe_initialize_distributed(arguments)
    from axolotl_jax.configs import load_config
    from axolotl_jax.eval.config import SweepConfig
    from axolotl_jax.eval.sweeps import MethodSpec, evaluate_methods

    config = load_config(SweepConfig, arguments.config, arguments.overrides)
    summaries, comparison = evaluate_methods(
        [MethodSpec(*method) for method in arguments.methods or [("model", "nano")]],
        arguments.meshes,
        config,
        arguments.output,
        labels=arguments.labels,
        depth=arguments.depth,
        completed_views=arguments.completed_views,
        allow_replace=arguments.replace,
    )
    messages = format_skipped_files(summaries[0]["skipped"])
    for summary in summaries:
        messages += _format_summary(summary)
    result = summaries[0]
    if comparison:
        messages += format_comparison(comparison)
        result = comparison | {"methods": summaries}
    messages.append(f"Wrote {arguments.output / 'report.html'}")
    return CommandOutput(result, "\n".join(messages))


def _tag_with_method_type(method_type: str, name: str) -> tuple[str, str]:
    return method_type, name


def _format_summary(summary: dict[str, Any]) -> list[str]:
    """Returns the messages for one method's `summary`: missing predictions, failure causes and mean metrics."""
    from axolotl_jax.eval.tables import SURFACE_COLUMN_HEADINGS

    missing_names = summary["missing"]
    messages = [f"{summary['model']}:"]
    messages += [f"  Missing {name}" for name in missing_names[:MAX_LISTED_FILE_COUNT]]
    if len(missing_names) > MAX_LISTED_FILE_COUNT:
        messages.append(f"  ... and {len(missing_names) - MAX_LISTED_FILE_COUNT:,} more, listed in summary.json")
    for cause, count in list(summary["causes"].items())[:MAX_LISTED_CAUSE_COUNT]:
        messages.append(f"  Failed {count} time(s): {cause}")
    for scenario_name, metrics in summary["scenarios"].items():
        messages.append(
            f"  {scenario_name}: F-score {metrics['f_score']:.3f} "
            f"(observed points only: {metrics['observed_points']['f_score']:.3f}) "
            f"over {metrics['objects']} objects, {metrics['failures']} failed, "
            f"{metrics['median_seconds']:.1f} s per object"
        )
        surface_scores = [
            f"{label}: {metrics[name]:.3f}"
            for name, label in SURFACE_COLUMN_HEADINGS.items()
            if name != "f_score" and metrics.get(name) is not None
        ]
        if surface_scores:
            messages.append(f"    {', '.join(surface_scores)}")
    return messages

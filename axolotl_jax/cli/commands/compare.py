"""Compare result directories of `evaluate`, using paired per-object differences.

Each directory is compared with the first one that has the same test set. With -o, it writes a combined table in
the paper's layout, differences.csv and report.html.

example:
  axolotl compare results/full results/without_mask -o table4
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from axolotl_jax.cli.argument_types import parse_local_path
from axolotl_jax.cli.reports import CommandOutput, format_comparison


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl compare` to `parser`."""
    parser.add_argument("first", type=Path, metavar="RESULTS", help="reference result directory")
    parser.add_argument("others", type=Path, nargs="+", metavar="OTHER", help="result directories to compare with it")
    parser.add_argument("-o", "--output", type=parse_local_path, metavar="DIR", help="output directory (default: none)")
    parser.add_argument(
        "--allow-protocol-mismatch", action="store_true", help="compare sweeps whose inputs or scoring settings differ"
    )


def run_command(arguments: Namespace) -> CommandOutput:
    """Compares the results, optionally writes the report, and returns the comparison summary."""
    from axolotl_jax.eval.comparison import compare_results

    summary = compare_results([arguments.first, *arguments.others], arguments.output, arguments.allow_protocol_mismatch)
    messages = format_comparison(summary)
    if arguments.output:
        messages.append(f"Wrote {arguments.output / 'report.html'}")
    if not messages:
        messages.append("The results are from different test sets; pass -o to write a combined table")
    return CommandOutput(summary, "\n".join(messages))

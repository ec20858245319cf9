"""Classify the objects of a dataset, and exclude categories or quality flags from training.

No data is deleted, and --keep reverts --drop. Without options, it prints the count of each flag and category.

example:
  axolotl filter dataset --drop missing_texture --drop poor_round_trip
  axolotl filter dataset --labels category_annotation.json --drop 'Buildings&&Outdoor'
"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from axolotl_jax.cli.arguments import add_dataset_argument
from axolotl_jax.cli.reports import CommandOutput

DEFAULT_IMAGE_ENCODER = "facebook/dinov3-vitl16-pretrain-lvd1689m"


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl filter` to `parser`."""
    add_dataset_argument(parser)
    parser.add_argument("--drop", action="append", default=[], metavar="NAME", help="flag or category to exclude")
    parser.add_argument("--keep", action="append", default=[], metavar="NAME", help="flag or category to include again")
    group = parser.add_argument_group("classification")
    group.add_argument(
        "--labels",
        type=Path,
        metavar="TABLE",
        help="labels for a subset of the objects: a CSV file with the columns `file` and `label`, or G-Objaverse JSON",
    )
    group.add_argument(
        "--encoder",
        default=DEFAULT_IMAGE_ENCODER,
        metavar="MODEL",
        help=f"Transformers image encoder (default: {DEFAULT_IMAGE_ENCODER})",
    )
    group.add_argument("--only", default="*", metavar="PATTERN", help="classify only the paths that match this glob")


def run_command(arguments: Namespace) -> CommandOutput:
    """Updates the categories and exclusions in the manifest, and returns the object counts."""
    from axolotl_jax.data_pipeline.filtering import filter_dataset

    dataset, label_count, accuracy = filter_dataset(
        arguments.dataset, arguments.drop, arguments.keep, arguments.labels, arguments.encoder, arguments.only
    )
    counts = Counter(name for entry in dataset.entries for name in (*entry.flags, entry.category) if name)
    messages = []
    for name, count in counts.most_common():
        suffix = "  (dropped)" if name in dataset.dropped else ""
        messages.append(f"{count:9,}  {name}{suffix}")
    if accuracy is not None:
        messages.append(f"Classifier accuracy: {accuracy:.0%} on a held-out fifth of {label_count:,} labeled objects")
    retained_count = len(dataset.retained_entries)
    messages.append(f"{dataset.directory}: {retained_count:,} of {len(dataset.entries):,} objects retained")
    report = {
        "objects": len(dataset.entries),
        "kept": retained_count,
        "counts": counts,
        "dropped": dataset.dropped,
        "labelled": label_count,
        "accuracy": accuracy,
    }
    return CommandOutput(report, "\n".join(messages))

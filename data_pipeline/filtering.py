"""Assigns categories to the objects of a dataset, and excludes categories or quality flags from training."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from axolotl_jax.data_pipeline.category_classifier import classify_objects
from axolotl_jax.data_pipeline.dataset import QUALITY_FLAGS, Dataset
from axolotl_jax.data_pipeline.labels import read_category_labels
from axolotl_jax.errors import InputError
from axolotl_jax.locks import lock_directory
from axolotl_jax.perception.embeddings import load_embedder


class FilterResult(NamedTuple):
    """The updated `dataset`, the number of labeled objects, and the classifier's accuracy on a fifth of those."""

    dataset: Dataset
    label_count: int
    accuracy: float | None


def filter_dataset(
    directory: Path,
    drop: Collection[str],
    keep: Collection[str],
    labels_path: Path | None,
    encoder_name: str,
    path_pattern: str,
) -> FilterResult:
    """Updates the manifest of the dataset in `directory`. No record is deleted.

    Args:
        directory: The dataset.
        drop: The flags and categories to exclude from training.
        keep: The flags and categories to include again.
        labels_path: A table of labels on which to train the classifier, or None to leave the categories unchanged.
        encoder_name: The Transformers image encoder of the classifier.
        path_pattern: A glob that selects the objects to classify.
    """
    with lock_directory(directory):
        original_dataset = Dataset.open(directory)
        dataset = original_dataset
        files_by_id = {entry.id: entry.file for entry in dataset.entries}
        labels = read_category_labels(labels_path, files_by_id) if labels_path else {}
        categories = {entry.category for entry in dataset.entries}
        valid_names = {*QUALITY_FLAGS, *dataset.dropped, *labels.values(), *categories} - {""}
        unknown_names = sorted({*drop, *keep} - valid_names)
        if unknown_names:
            raise InputError(
                f"'{unknown_names[0]}' is neither a flag nor a category; "
                f"expected one of {', '.join(sorted(valid_names))}"
            )
        accuracy = None
        if labels:
            dataset, accuracy = classify_objects(dataset, labels, encoder_name, load_embedder, path_pattern)
        dataset = replace(dataset, dropped=tuple(sorted({*dataset.dropped, *drop} - {*keep})))
        if dataset != original_dataset:
            dataset.write_manifest()
    return FilterResult(dataset, len(labels), accuracy)

"""Writes the mean of a fine-tuned model's parameters and those that it started from, in float16.

python scripts/average_models.py INITIAL_MODEL FINE_TUNED_MODEL OUTPUT_DIRECTORY
"""

import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from axolotl_jax.weights.model_directory import write_weights
from axolotl_jax.weights.registry import load_weights


def main(initial_name: str, fine_tuned_name: str, output_directory: str) -> None:
    """Writes the averaged model, which has the config and the license of the fine-tuned one."""
    initial = load_weights(initial_name)
    fine_tuned = load_weights(fine_tuned_name)
    params = jax.tree.map(lambda *leaves: np.mean(leaves, 0, dtype=np.float32), initial.params, fine_tuned.params)
    provenance = fine_tuned.provenance | {"averaged_with_initial_model": True}
    write_weights(Path(output_directory), replace(fine_tuned, params=params, provenance=provenance), "float16")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Loader throughput on one core, at the paper's sizes, reading from disk. The latents are placeholders in memory.

The dataset has few objects, so its shards are evicted from the page cache before every sample.
"""

import os
import subprocess
import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import trimesh

from axolotl_jax.data_pipeline.augmentation import pack_frame
from axolotl_jax.data_pipeline.dataset import Dataset
from axolotl_jax.data_pipeline.loader import FlowSample, FlowSampler, create_data_loader
from axolotl_jax.data_pipeline.regimes import RegimeConfig
from axolotl_jax.data_pipeline.workers import WORKER_ENVIRONMENT, retain_freed_memory
from axolotl_jax.geometry import Frame
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.models.variants import PAPER
from benchmarks.timing import format_duration, measure_seconds, print_table_row

BATCH_SIZE = 2
CONFIG_OVERRIDES = ("--config.autoencoder=", "--config.prepare.validation_share=0")
STEPS_PER_REPEAT = 40
REPEAT_COUNT = 4
TARGET_SAMPLES_PER_SECOND = 40
# The paper's. Grain takes milliseconds to shuffle an index of a range of a few objects.
OBJECT_COUNT = 407_000


def benchmark_loading(meshes: list[TexturedMesh]) -> None:
    """Prepares a dataset of `meshes`, and runs `measure_throughput` on it in a process that is pinned to one core."""
    with TemporaryDirectory() as mesh_directory, TemporaryDirectory() as dataset_directory:
        for index, mesh in enumerate(meshes):
            trimesh.Trimesh(**trimesh.triangles.to_kwargs(mesh.triangles)).export(f"{mesh_directory}/{index}.ply")
        argv = ["prepare", mesh_directory, "-o", dataset_directory, "--config", "paper", *CONFIG_OVERRIDES]
        subprocess.run([sys.executable, "-m", "axolotl_jax", *argv], check=True, capture_output=True)
        with patch.dict(os.environ, WORKER_ENVIRONMENT):
            subprocess.run(["taskset", "-c", "0", sys.executable, "-m", __name__, dataset_directory], check=True)


def measure_throughput(dataset_directory: Path) -> None:
    """Prints a table row with the samples per second that the loader produces from `dataset_directory`."""
    retain_freed_memory()  # As in a loader worker.
    records = Dataset.open(dataset_directory).open_records("train")
    zeros = np.zeros((1, PAPER.vae.tokens, PAPER.vae.channels), np.float16)
    latent_records = [{"placements": pack_frame(Frame())[None], "mean": zeros, "log_variance": zeros}] * len(records)
    sampler = FlowSampler(records, latent_records, RegimeConfig(single_view_edits=False), PAPER.conditioner)
    shard_files = [path.open("rb") for path in dataset_directory.rglob("*.array_record*")]
    os.sync()  # Pages that are not yet written cannot be evicted.

    def sample_from_disk(index: int, rng: np.random.Generator) -> FlowSample:
        for file in shard_files:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return sampler(index % len(records), rng)

    steps = range((REPEAT_COUNT + 2) * STEPS_PER_REPEAT)
    with create_data_loader(
        sample_from_disk, OBJECT_COUNT, BATCH_SIZE, range(BATCH_SIZE), steps, seed=0, worker_count=0
    ) as loader:
        warmup_seconds, *durations = (
            measure_seconds(lambda: all(islice(loader, STEPS_PER_REPEAT))) for _ in range(REPEAT_COUNT + 1)
        )
    sample_count = STEPS_PER_REPEAT * BATCH_SIZE
    rates = sample_count / np.array(durations)
    mean_rate = sample_count / np.mean(durations)
    status = "met" if mean_rate >= TARGET_SAMPLES_PER_SECOND else "**missed**"
    print_table_row(
        "Loader, a sample on one core, from disk",
        "",
        format_duration(1 / mean_rate),
        "",
        f"{mean_rate:.0f} a second ({rates.min():.0f} to {rates.max():.0f})",
        f"{TARGET_SAMPLES_PER_SECOND} a second {status}",
        f"{warmup_seconds - durations[0]:.1f} s",
    )


if __name__ == "__main__":
    measure_throughput(Path(sys.argv[1]))

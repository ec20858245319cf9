"""View counts and patch masks as a config's regimes draw them, and random training batches that have those."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import trimesh

from axolotl_jax.apps.demo_mesh import make_demo_mesh
from axolotl_jax.data_pipeline.augmented_object import AugmentedObject
from axolotl_jax.data_pipeline.dataset import Dataset
from axolotl_jax.data_pipeline.loader import FlowSample
from axolotl_jax.data_pipeline.regimes import sample_observation
from axolotl_jax.geometry import Frame
from axolotl_jax.models.inputs import Conditions, to_conditions
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.step import get_batch_shapes

# The masks are drawn relative to the image, so small images give the same distribution sooner.
PIXELS_PER_PATCH = 4
RENDERED_VIEW_COUNT = 32


def sample_view_masks(config: TrainConfig, sample_count: int) -> Conditions:
    """Returns conditions of `sample_count` observations of the demo mesh. Only `view_mask` and `patch_mask` are set."""
    image_config = config.model.conditioner.images
    image_size = image_config.grid_size * PIXELS_PER_PATCH
    small_images = replace(image_config, image_size=image_size, patch_size=PIXELS_PER_PATCH)
    conditioner = replace(config.model.conditioner, images=small_images, points=None, carving=0)
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as mesh_directory, TemporaryDirectory() as dataset_directory:
        mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(make_demo_mesh().triangles))
        mesh.export(f"{mesh_directory}/demo.ply")
        argv = ["prepare", mesh_directory, "-o", dataset_directory, "--config", "tiny", "--workers", "0"]
        argv += [f"--config.prepare.views={RENDERED_VIEW_COUNT}", f"--config.prepare.image_size={image_size}"]
        argv += ["--config.autoencoder="]
        subprocess.run([sys.executable, "-m", "axolotl_jax", *argv], check=True, capture_output=True)
        augmented = AugmentedObject.from_record(Dataset.open(Path(dataset_directory)).open_records("train")[0], Frame())
        observations = (
            sample_observation(rng, augmented, conditioner.views, config.regimes) for _ in range(sample_count)
        )
        samples = [
            to_conditions(observation, conditioner, pad_views=True)._replace(images=None, rays=None)
            for observation in observations
        ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *samples)


def make_random_batch(config: TrainConfig, view_counts: tuple[int, ...]) -> FlowSample:
    """Returns a batch of random values whose samples have `view_counts` views, repeated to `config.batch_size`."""
    rng = np.random.default_rng(0)
    batch = jax.tree.map(lambda leaf: rng.uniform(0.1, 1, leaf.shape).astype(leaf.dtype), get_batch_shapes(config))
    view_mask = np.arange(config.model.conditioner.views) < np.resize(view_counts, config.batch_size)[:, None]
    images = rng.integers(256, size=batch.conditions.images.shape, dtype=np.uint8)
    return batch._replace(conditions=batch.conditions._replace(images=images, view_mask=view_mask))

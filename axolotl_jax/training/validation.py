"""Validation during training: generates a fixed set of objects from fixed inputs, and scores and renders the meshes.

The networks run on the full device mesh, as in training. Process 0 then extracts the isosurfaces.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Float
from PIL import Image

from axolotl_jax.arrays import PyTree, tile_rows
from axolotl_jax.completion.latents import make_latent_field, sample_latents, sample_posterior
from axolotl_jax.completion.meshing import decode_mesh
from axolotl_jax.data_pipeline.loader import TrainingExample, sample_training_examples
from axolotl_jax.errors import NoSurfaceError
from axolotl_jax.geometry.point_metrics import score_points
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.models.inputs import Conditions
from axolotl_jax.models.networks import Networks
from axolotl_jax.sharding import count_batch_shards, get_local_batch_indices, make_replicated_sharding, shard_batch
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.data import TrainingData
from axolotl_jax.visualization.training_samples import TrainingSample, render_training_samples

MAX_GRID_RESOLUTION = 128
SURFACE_SAMPLE_COUNT = 32768
MAX_FIGURE_ROW_COUNT = 8


class ValidationResult(NamedTuple):
    """A record of `validation.jsonl`, and a figure of the first objects."""

    metrics: dict[str, Any]
    figure: Image.Image


class Validator:
    """Scores the parameters of a run on up to `config.validation_objects` fixed examples of `data`.

    The examples come from the `validation` split, or from the `train` split if the dataset has no held-out objects.
    """

    def __init__(self, config: TrainConfig, data: TrainingData, mesh: Mesh) -> None:
        self._config = config
        self._data = data
        self._mesh = mesh
        self._split = "validation" if data.dataset.list_usable_entries("validation") else "train"
        example_count = min(config.validation_objects, len(data.dataset.list_usable_entries(self._split)))
        self._examples = sample_training_examples(
            data.dataset, config.regimes, config.model.conditioner, example_count, seed=0, split=self._split
        )
        vae_config = config.model.vae
        inputs: list[Any]
        if config.stage == "autoencoder":
            inputs = [example.encoder_input[: vae_config.input_points] for example in self._examples]
        else:
            inputs = [example.conditions for example in self._examples]
        self._inputs = jax.tree.map(lambda *leaves: np.stack(leaves), *inputs)
        noise_shape = (example_count, vae_config.tokens, vae_config.channels)
        self._noise = np.random.default_rng(0).standard_normal(noise_shape, np.float32)
        self._predict_fn = jax.jit(
            partial(_predict_latents, config, mesh.abstract_mesh), out_shardings=make_replicated_sharding(mesh)
        )

    def evaluate_params(self, params: PyTree) -> ValidationResult | None:
        """Returns the mean F-score of `params` and a figure in process 0, and None elsewhere.

        This is a collective operation: every process must call it.
        """
        all_latents = self._predict_all_latents(params)
        autoencoder = self._data.autoencoder
        if autoencoder is None:
            replicate = jax.jit(lambda tree: tree, out_shardings=make_replicated_sharding(self._mesh))
            host_vae_params = jax.device_get(replicate(params["vae"]))
        if jax.process_index() > 0:
            return None
        vae_params = autoencoder.to_inference_params()["vae"] if autoencoder else jax.device_put(host_vae_params)
        f_scores = []
        figure_rows = []
        for example, latents in zip(self._examples, all_latents, strict=True):
            triangles = self._decode_triangles(vae_params, latents)
            f_score = _compute_f_score(triangles, example.surface_points)
            f_scores.append(f_score)
            figure_rows.append(self._make_figure_row(example, triangles, f_score))
        metrics = {"f_score": float(np.mean(f_scores)), "objects": len(self._examples), "split": self._split}
        return ValidationResult(metrics, render_training_samples(figure_rows[:MAX_FIGURE_ROW_COUNT]))

    def _predict_all_latents(self, params: PyTree) -> Float[np.ndarray, "examples tokens channels"]:
        """Predicts one example per batch shard at a time. The last batch is padded by wrapping around."""
        batch_size = count_batch_shards(self._mesh)
        example_count = len(self._examples)
        local_indices = np.array(get_local_batch_indices(batch_size, self._mesh))
        latent_batches = []
        for start in range(0, example_count, batch_size):
            indices = (start + local_indices) % example_count
            local_batch = jax.tree.map(lambda leaf, indices=indices: leaf[indices], (self._inputs, self._noise))
            inputs, noise = shard_batch(local_batch, self._mesh, batch_size)
            latent_batches.append(np.asarray(self._predict_fn(params, inputs, noise)))
        return np.concatenate(latent_batches)[:example_count]

    def _decode_triangles(
        self, vae_params: PyTree, latents: Float[np.ndarray, "tokens channels"]
    ) -> Float[np.ndarray, "faces 3 3"]:
        """Returns the isosurface of `latents`, which has no faces if the field never changes sign."""
        model_config = self._config.model
        resolution = min(model_config.sampling.resolution, MAX_GRID_RESOLUTION)
        sampling_config = replace(model_config.sampling, resolution=resolution)
        try:
            field = make_latent_field(Networks.from_config(model_config).vae, vae_params, latents[None])
            vertices, faces = decode_mesh(field, sampling_config, None)
        except NoSurfaceError:
            return np.zeros((0, 3, 3))
        return vertices[faces]

    def _make_figure_row(
        self, example: TrainingExample, triangles: Float[np.ndarray, "faces 3 3"], f_score: float
    ) -> TrainingSample:
        is_autoencoder = self._config.stage == "autoencoder"
        regime = "round_trip" if is_autoencoder else example.regime
        conditions = None if is_autoencoder else example.conditions
        caption = f"F {f_score:.2f}, {regime}"
        return TrainingSample(
            example.name, caption, example.surface_points, example.encoder_input, conditions, triangles
        )


def _predict_latents(
    config: TrainConfig,
    mesh: AbstractMesh,
    params: PyTree,
    inputs: Conditions | Float[jax.Array, "batch points 6"],
    noise: Float[jax.Array, "batch tokens channels"],
) -> Float[jax.Array, "batch tokens channels"]:
    """Samples latents from the flow model if `inputs` are `Conditions`, and otherwise from the VAE posterior."""
    with jax.sharding.use_abstract_mesh(mesh):
        if isinstance(inputs, Conditions):
            return sample_latents(config.model, params, inputs, noise)
        return sample_posterior(Networks.from_config(config.model).vae, params["vae"], inputs, noise)


def _compute_f_score(triangles: Float[np.ndarray, "faces 3 3"], true_points: Float[np.ndarray, "points 3"]) -> float:
    """Returns the F-score of `triangles` against `true_points`, without ICP. An empty mesh scores 0."""
    if len(triangles) == 0:
        return 0.0
    points = sample_surface(np.random.default_rng(0), triangles, SURFACE_SAMPLE_COUNT).points.astype(np.float32)
    return score_points(points, tile_rows(true_points, SURFACE_SAMPLE_COUNT), icp=False)["f_score"]

import shutil
from functools import partial

import jax
import numpy as np
import pytest

from axolotl_jax.data_pipeline import encode
from axolotl_jax.data_pipeline.dataset import POOR_ROUND_TRIP, Dataset
from axolotl_jax.data_pipeline.latent_cache import LatentCache
from axolotl_jax.data_pipeline.reconstruction_score import compute_reconstruction_score, sample_probes
from axolotl_jax.geometry import Frame
from axolotl_jax.locks import lock_for_reading


def test_reconstruction_score_penalizes_missing_and_extra_volume(dataset_directory, rng):
    dataset = Dataset.open(dataset_directory)
    sphere_index = [entry.file for entry in dataset.entries].index("ball.ply")
    probes = sample_probes(rng, dataset.open_records("train")[sphere_index], Frame())
    sphere_sdf = 1.01 - np.linalg.norm(probes.points, axis=1)
    half_space_sdf = probes.points[:, 0]
    assert compute_reconstruction_score(sphere_sdf, probes.is_inside) > 0.98
    assert compute_reconstruction_score(np.minimum(sphere_sdf, half_space_sdf), probes.is_inside) < 0.7
    assert compute_reconstruction_score(np.maximum(sphere_sdf, half_space_sdf), probes.is_inside) < 0.7


@pytest.mark.slow
def test_encode_in_padded_batches_with_workers_matches_default(run_cli, dataset_directory, tmp_path, monkeypatch):
    def read_latents(directory):
        dataset = Dataset.open(directory)
        records = LatentCache.open(dataset).open_records("train", dataset.entries)
        return [{**record, "score": entry.round_trip} for record, entry in zip(records, dataset.entries, strict=True)]

    directory = shutil.copytree(dataset_directory, tmp_path / "dataset", ignore=shutil.ignore_patterns("latents"))
    monkeypatch.setattr(encode, "MIN_OBJECTS_PER_WORKER", 1)
    # On one device, the four objects make a full batch and a padded one.
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    model_directory = dataset_directory / "latents" / "autoencoder"
    assert run_cli("encode", directory, "--model", model_directory, "--batch-size", 3, "--workers", 2) == {"encoded": 4}
    assert_close = partial(np.testing.assert_allclose, atol=5e-3)
    jax.tree.map(assert_close, read_latents(directory), read_latents(dataset_directory))


def test_encode_resumes_after_interruption_with_scores_of_new_autoencoder(
    run_cli, dataset_directory, tmp_path, monkeypatch
):
    directory = shutil.copytree(dataset_directory, tmp_path / "dataset")
    original_cache = LatentCache.open(Dataset.open(directory))
    # The autoencoder of `tiny` has random weights.
    assert all(POOR_ROUND_TRIP in entry.flags for entry in original_cache.dataset.entries)

    argv = ("encode", directory, "--model", "nano")
    assert "set --replace" in run_cli(*argv, expect_error=True)
    with lock_for_reading(directory):
        assert "a training run is reading it" in run_cli(*argv, "--replace", expect_error=True)

    scores = []

    def fail_on_third_call(*arguments):
        if len(scores) == 2:
            raise OSError("the disk is full")
        scores.append(compute_reconstruction_score(*arguments))
        return scores[-1]

    with monkeypatch.context() as patch:
        patch.setattr(encode, "compute_reconstruction_score", fail_on_third_call)
        assert "the disk is full" in run_cli(*argv, "--replace", expect_error=True)
    assert LatentCache.open(Dataset.open(directory)) == original_cache
    assert run_cli(*argv, "--replace") == {"encoded": 2}

    new_cache = LatentCache.open(Dataset.open(directory))
    assert new_cache.encoder_fingerprint != original_cache.encoder_fingerprint
    assert [entry.round_trip for entry in new_cache.dataset.entries[:2]] == pytest.approx(scores)
    assert not any(entry.flags for entry in new_cache.dataset.entries)

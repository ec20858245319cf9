import numpy as np

from axolotl_jax.data_pipeline.loader import create_data_loader


def load_samples(steps, batch_indices=(0, 1)):
    """Returns samples whose integer part is the object index and whose fractional part is random."""
    with create_data_loader(
        lambda index, rng: index + rng.random(),
        object_count=5,
        batch_size=2,
        batch_indices=batch_indices,
        steps=steps,
        seed=3,
        worker_count=0,
    ) as loader:
        return np.concatenate(list(loader))


def test_data_loader_samples_depend_only_on_step_and_batch_index():
    all_samples = load_samples(range(10))
    np.testing.assert_array_equal(load_samples(range(4, 7)), all_samples[8:14])
    np.testing.assert_array_equal(load_samples(range(4, 7), [1]), all_samples[9:14:2])


def test_data_loader_visits_objects_equally_with_independent_generators():
    samples = load_samples(range(10))
    assert np.bincount(samples.astype(int)).tolist() == [4] * 5
    assert len(set(samples)) == 20

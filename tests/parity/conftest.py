import json
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from axolotl_jax.weights.torch_converter import WeightConverter
from axolotl_jax.weights.torch_reader import open_tensors, select_by_prefix


class ReferenceCase:
    """One directory of upstream's weights, inputs and outputs. It tracks the arrays that no test has accessed."""

    def __init__(self, directory):
        self.config = json.loads((directory / "config.json").read_text())
        self.weights = open_tensors(directory / "weights.safetensors")
        self.arrays = load_file(directory / "io.safetensors")
        self.unused_names = set(self.arrays)

    def __getitem__(self, name):
        self.unused_names.discard(name)
        return self.arrays[name]

    def __contains__(self, name):
        return name in self.arrays

    def load_params(self, config, prefix=""):
        """Returns the weights under `prefix` as the Flax parameters of the network that `config` describes."""
        params = WeightConverter.from_config(config).from_torch(select_by_prefix(self.weights, prefix))
        return jax.device_put(jax.tree.map(np.asarray, params))

    def assert_matches(self, name, actual, tolerance=5e-5):
        """Compares `actual` with the array `name`. `tolerance` is relative to that array's largest magnitude."""
        expected = self[name]
        assert np.size(actual) == expected.size, name
        max_error = np.abs(np.reshape(actual, expected.shape) - expected).max()
        assert max_error <= tolerance * np.abs(expected).max(), name

    def assert_recorded_match(self, actual_by_name):
        """Calls `assert_matches` on the entries of `actual_by_name` that this case has recorded."""
        for name in actual_by_name.keys() & self.arrays.keys():
            self.assert_matches(name, actual_by_name[name])


@pytest.fixture
def open_case(reference_directory):
    """A function that opens a `ReferenceCase` by name. The test fails if it leaves any of its arrays unused."""
    cases = []

    def open_reference_case(name):
        cases.append(ReferenceCase(reference_directory / name))
        return cases[-1]

    yield open_reference_case
    assert not {name for case in cases for name in case.unused_names}


@pytest.fixture
def apply_with_intermediates():
    """A function that returns a module's output, and a function from a submodule's path to its last output."""

    def apply_module(module, params, *inputs, method=None):
        apply_fn = jax.jit(partial(module.apply, method=method, capture_intermediates=True))
        output, state = apply_fn({"params": params}, *inputs)

        def get_intermediate(path):
            node = state["intermediates"]
            for name in path.split("/"):
                node = node[name]
            return node["__call__"][-1]

        return output, get_intermediate

    return apply_module


@pytest.fixture
def read_manifest(reference_directory):
    """A function that returns the tensor shapes and parameter count of a released checkpoint, by name."""
    return lambda name: json.loads((reference_directory / "manifests" / f"{name}.json").read_text())


@pytest.fixture
def decode_dense_grid():
    """A function that evaluates a bound VAE's field on upstream's grid of `grid_size`³ nodes."""

    def decode_grid(vae, latents, grid_size):
        coordinates = np.linspace(-1.01, 1.01, grid_size, dtype=np.float32)
        nodes = np.stack(np.meshgrid(coordinates, coordinates, coordinates, indexing="ij"), -1).reshape(1, -1, 3)
        values = vae.query_field(vae.decode(latents), nodes.repeat(len(latents), 0))
        return np.reshape(values, (-1, grid_size, grid_size, grid_size))

    return decode_grid

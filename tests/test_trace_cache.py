from typing import NamedTuple

import jax
import numpy as np
import pytest

from axolotl_jax import trace_cache
from axolotl_jax.trace_cache import enable_trace_cache, jit_with_trace_cache, register_output_type

VALUES = np.arange(3, dtype=np.float32)


@register_output_type
class Powers(NamedTuple):
    base: jax.Array
    power: jax.Array


@pytest.fixture
def traced_exponents():
    return []


@pytest.fixture
def make_function(traced_exponents):
    """Returns a factory of equal functions that share no in-memory cache, as in separate processes."""

    def make_jitted_function():
        def compute_powers(values, exponent):
            traced_exponents.append(exponent)
            return Powers(values, values**exponent)

        return jit_with_trace_cache(compute_powers, static_argnames="exponent")

    return make_jitted_function


def test_trace_cache_traces_once_per_signature(tmp_path, make_function, traced_exponents):
    with enable_trace_cache(tmp_path):
        for values, exponent in [(VALUES, 2), (VALUES + 1, 2), (VALUES, 3), (VALUES[:2], 2), (VALUES, 3)]:
            actual = make_function()(values, exponent)
            np.testing.assert_array_equal(actual.power, values**exponent)
    assert traced_exponents == [2, 3, 2]


def test_trace_cache_traces_again_in_another_environment(tmp_path, monkeypatch, make_function, traced_exponents):
    monkeypatch.setattr(trace_cache, "MAX_VERSION_COUNT", 1)
    for backend in ("cpu", "plain"):
        monkeypatch.setenv("AXOLOTL_KERNELS", backend)
        with enable_trace_cache(tmp_path):
            make_function()(VALUES, 2)
    assert traced_exponents == [2, 2]
    assert len(list(tmp_path.iterdir())) == 1


def test_trace_cache_replaces_truncated_file(tmp_path, make_function, traced_exponents):
    with enable_trace_cache(tmp_path):
        make_function()(VALUES, 2)
        (path,) = tmp_path.glob("*/*")
        path.write_bytes(path.read_bytes()[:100])
        for _ in range(2):
            np.testing.assert_array_equal(make_function()(VALUES, 2).power, VALUES**2)
    assert traced_exponents == [2, 2]


def test_trace_cache_ignores_unwritable_directory(tmp_path, make_function):
    (tmp_path / "file").touch()
    with enable_trace_cache(tmp_path / "file"):
        np.testing.assert_array_equal(make_function()(VALUES, 2).power, VALUES**2)


def test_trace_cache_allows_transformations(tmp_path, make_function):
    function = make_function()
    with enable_trace_cache(tmp_path):
        function(VALUES[0], 2)
        actual = jax.vmap(jax.grad(lambda value: function(value, 2).power))(VALUES)
    np.testing.assert_array_equal(actual, 2 * VALUES)

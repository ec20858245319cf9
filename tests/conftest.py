"""Fixtures and JAX settings that all tests share."""

import gc
import json
import os
from pathlib import Path

# Test processes occupy every core, where the busy-waiting threads of BLAS would only slow them down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest
import trimesh

os.environ["NO_GCE_CHECK"] = "true"
gc.set_threshold(2000, 10, 1000)  # The same thresholds as `cli.main`.

# Names of the test directories and modules whose run time is dominated by compiling small networks.
COMPILE_BOUND_TESTS = {"models", "parity", "test_sharding", "test_planner", "test_convert", "test_lowering"}
# The test directories with the slowest files. They start first, so that no worker runs a slow file alone at the end.
SLOW_DIRECTORIES = ("training", "cli", "apps", "completion", "eval", "weights", "data_pipeline", "parity")


@pytest.hookimpl(tryfirst=True)  # xdist's own hook reads the groups.
def pytest_collection_modifyitems(items):
    """Moves the tests of `SLOW_DIRECTORIES` to the front, in that order, and assigns each file to one worker.

    The files that use `uninterrupted_run` share a worker, so that its train step is traced and compiled once.
    """
    shared_paths = {item.path for item in items if "uninterrupted_run" in item.fixturenames}
    for item in items:
        group_name = "uninterrupted_run" if item.path in shared_paths else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group_name))
    ranks = {name: rank for rank, name in enumerate(SLOW_DIRECTORIES)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


def set_optimizations_disabled(is_disabled):
    """Sets `jax_disable_most_optimizations` for this process and its subprocesses, and returns its previous value."""
    import jax

    was_disabled = jax.config.read("jax_disable_most_optimizations")
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_disabled)
    jax.config.update("jax_disable_most_optimizations", is_disabled)
    return was_disabled


def pytest_runtest_setup(item):
    """Disables most XLA optimizations for `COMPILE_BOUND_TESTS` and tests marked `compile_bound`, and no others.

    Unoptimized geometry kernels run many times slower, and later tests would reuse them.
    """
    is_listed = bool({item.path.parent.name, item.path.stem} & COMPILE_BOUND_TESTS)
    set_optimizations_disabled(is_listed or item.get_closest_marker("compile_bound") is not None)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """JAX's persistent cache, shared with subprocesses. It is temporary unless `JAX_COMPILATION_CACHE_DIR` is set."""
    import jax

    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent  # Common to all workers.
    cache_directory = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(base_directory / "compiled"))
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture
def rng():
    """A NumPy generator with seed 0."""
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real meshes and captures. Skips the test if `AXOLOTL_DATA_DIR` is not set."""
    if not os.environ.get("AXOLOTL_DATA_DIR"):
        pytest.skip("AXOLOTL_DATA_DIR is not set to a directory of real meshes and captures")
    return Path(os.environ["AXOLOTL_DATA_DIR"])


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """A function that runs a command and returns its JSON report or, with `expect_error`, its error message."""
    from axolotl_jax.cli import main

    # Other tests of this process have traced the same programs, so stored ones would only be compiled again.
    monkeypatch.setattr("axolotl_jax.cli.TRACE_CACHE_COMMANDS", ())

    def run_command(*argv, expect_error=False):
        capsys.readouterr()
        exit_status = main([*map(str, argv), "--json"])
        stdout, stderr = capsys.readouterr()
        assert exit_status == (1 if expect_error else 0), stderr
        if expect_error:
            assert not stdout
            return stderr.splitlines()[-1]
        return json.loads(stdout)

    return run_command


@pytest.fixture(scope="session")
def mesh_directory(tmp_path_factory):
    """A directory of four primitive meshes, each in a different format."""
    directory = tmp_path_factory.mktemp("meshes")
    trimesh.creation.box([1, 2, 3]).export(directory / "box.glb")
    trimesh.creation.icosphere(2).export(directory / "ball.ply")
    trimesh.creation.torus(1, 0.4).export(directory / "ring.obj")
    trimesh.creation.cone(1, 2).export(directory / "cône.STL")
    return directory


@pytest.fixture(scope="session")
def dataset_directory(mesh_directory, tmp_path_factory):
    """The output of `axolotl prepare` for `mesh_directory`, with the `tiny` config."""
    from axolotl_jax.cli import main

    directory = tmp_path_factory.mktemp("dataset")
    # Tests compare the records byte for byte, and unoptimized kernels round differently.
    was_disabled = set_optimizations_disabled(False)
    assert main(["prepare", str(mesh_directory), "-o", str(directory), "--config", "tiny", "--workers", "0"]) == 0
    set_optimizations_disabled(was_disabled)
    return directory


@pytest.fixture(scope="session")
def nano_model():
    """The bundled `nano` model."""
    import axolotl_jax

    return axolotl_jax.load("nano")


@pytest.fixture(scope="session")
def reference_directory():
    """The directory of reference checkpoints and outputs: `AXOLOTL_REFERENCE_DIR`, or else `tests/reference`."""
    return Path(os.environ.get("AXOLOTL_REFERENCE_DIR") or Path(__file__).parent / "reference")


@pytest.fixture(scope="session")
def hunyuan_directory(reference_directory, tmp_path_factory):
    """The model directory of a small Hunyuan3D-2.1 with random weights, converted from the upstream layout."""
    from axolotl_jax.weights.convert import convert_checkpoint

    directory = tmp_path_factory.mktemp("hunyuan") / "model"
    convert_checkpoint(reference_directory / "checkpoints" / "Hunyuan3D-2.1", directory)
    return directory


@pytest.fixture
def assert_body_settles():
    """A function that simulates an output directory of `axolotl physics`, and asserts that the body ends at rest."""
    import mujoco

    def assert_rests_on_floor(directory):
        model = mujoco.MjModel.from_xml_path(str(directory / "scene.xml"))
        data = mujoco.MjData(model)
        mujoco.mj_step(model, data, 2500)
        mesh = trimesh.load_mesh(directory / "visual.obj")
        rotation = data.xmat[1].reshape(3, 3)
        vertex_heights = mesh.vertices @ rotation[2] + data.qpos[2]
        assert abs(data.qvel).max() < 0.01
        assert abs(vertex_heights.min()) < 0.02 * mesh.extents.max()

    return assert_rests_on_floor

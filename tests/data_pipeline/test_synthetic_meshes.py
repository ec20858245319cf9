import shutil

import numpy as np
import pytest

from axolotl_jax.data_pipeline.leakage import find_validation_copies
from axolotl_jax.data_pipeline.procedural import FIELD_SAMPLERS, sample_procedural_mesh
from axolotl_jax.data_pipeline.sources import find_mesh_sources
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.mesh.components import count_open_edges

WIDEN_FLAGS = ("--config", "tiny", "--count", 12)


@pytest.mark.parametrize("shape_type", list(FIELD_SAMPLERS))
def test_procedural_mesh_is_watertight_with_outward_normals(rng, shape_type):
    for _ in range(3):
        triangles = sample_procedural_mesh(rng, shape_type).triangles
        faces = np.unique(triangles.reshape(-1, 3), axis=0, return_inverse=True)[1].reshape(-1, 3)
        assert count_open_edges(faces) == 0
        assert np.linalg.det(triangles).sum() > 0


def test_widen_is_reproducible_when_output_is_inside_input(run_cli, mesh_directory, tmp_path):
    input_directory = shutil.copytree(mesh_directory, tmp_path / "meshes")
    output_directory = input_directory / "synthetic"
    argv = ["widen", input_directory, "-o", output_directory, *WIDEN_FLAGS]
    assert run_cli(*argv)["kinds"]["stretched"]
    expected = {path: path.read_bytes() for path in output_directory.glob("*.ply")}
    assert len(expected) == 12
    assert all(len(read_mesh(path).triangles) for path in expected)
    run_cli(*argv)
    assert {path: path.read_bytes() for path in output_directory.glob("*.ply")} == expected

    sources, _ = find_mesh_sources(output_directory, tmp_path / "unpacked")
    derived_names = {path.name for path in expected if path.name.startswith(("stretched", "joined"))}
    assert find_validation_copies(sources, validation_fraction=1).keys() == derived_names
    assert not find_validation_copies(sources, validation_fraction=0)


def test_widen_does_not_derive_meshes_from_validation_objects(run_cli, mesh_directory, tmp_path):
    argv = ["widen", mesh_directory, "-o", tmp_path / "synthetic", *WIDEN_FLAGS, "--config.prepare.validation_share=1"]
    assert "held out" in run_cli(*argv, expect_error=True)

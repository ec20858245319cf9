"""Rules that keep the training split apart from the validation split and from the paper's test sets."""

import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pydantic

from axolotl_jax.data_pipeline.sources import MeshSource
from axolotl_jax.errors import wrap_read_errors
from axolotl_jax.mesh.textured_mesh import TexturedMesh

# The file names that `write_synthetic_meshes` uses.
SYNTHETIC_NAME_PATTERN = re.compile(r"(?:^|/)(?:stretched|joined|rounded|turned|creature|tool)-\d{6}\.ply$")
# Beside the synthetic meshes: the lowest split hash among the originals of each, by file name.
ORIGINS_FILE_NAME = ".origins.json"
# Each test set is recognized by a directory or archive with its name, or by its released layout.
TEST_SET_PATTERNS = {
    "Toys4K": re.compile(
        r"(?:^|/)toys[ _-]?4k[^/]*/|(?:^|/)([^/]+)/(\1_\d{3})/(?:mesh\.obj|\2\.blend(?:\.glb)?)$", re.IGNORECASE
    ),
    "OmniObject3D": re.compile(r"omniobject3d[^/]*/|_\d{3}/Scan/Scan\.obj$", re.IGNORECASE),
}


def compute_split_hash(mesh: TexturedMesh) -> float:
    """Returns a hash in [0, 1) of the geometry of `mesh`, which is held out if this is below the validation fraction.

    The split of an object therefore does not change as the dataset grows.
    """
    geometry_hash = hashlib.sha256(mesh.triangles.tobytes()).hexdigest()
    return int(geometry_hash[:8], 16) / 2**32


def is_synthetic_name(name: str) -> bool:
    """Returns whether the relative path `name` is an output of `axolotl widen`. Such a mesh is never held out."""
    return bool(SYNTHETIC_NAME_PATTERN.search(name))


def find_test_objects(sources: Sequence[MeshSource]) -> dict[str, str]:
    """Returns a skip reason, by name, for each of `sources` that belongs to a test set which is mixed with other data.

    The result is empty if the sources are one test set and nothing else, because that choice is deliberate.
    """
    test_set_names = {
        source.name: next((name for name, pattern in TEST_SET_PATTERNS.items() if pattern.search(source.name)), "")
        for source in sources
        if not is_synthetic_name(source.name)
    }
    if len(set(test_set_names.values())) == 1:
        return {}
    return {
        name: f"belongs to the test set {test_set_name}; set `include_test_sets` to train on it"
        for name, test_set_name in test_set_names.items()
        if test_set_name
    }


def find_validation_copies(sources: Sequence[MeshSource], validation_fraction: float) -> dict[str, str]:
    """Returns a skip reason, by name, for each of `sources` that is derived from an object that is held out.

    These exist if `axolotl widen` ran with a lower `validation_fraction`.
    """
    read_origins = functools.cache(_read_origins)
    return {
        source.name: "is derived from a validation object; run `axolotl widen` again with this config"
        for source in sources
        if is_synthetic_name(source.name)
        and read_origins(source.path.parent).get(PurePosixPath(source.name).name, 1) < validation_fraction
    }


def _read_origins(directory: Path) -> dict[str, float]:
    path = directory / ORIGINS_FILE_NAME
    if not path.exists():
        return {}
    with wrap_read_errors(path, "a table of split hashes"):
        return pydantic.TypeAdapter(dict[str, float]).validate_json(path.read_bytes())

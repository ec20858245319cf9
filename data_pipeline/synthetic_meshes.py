"""Enlarges a small collection with synthetic meshes: stretched or joined copies of its own, and procedural shapes."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh
from tqdm import trange

from axolotl_jax.data_pipeline.leakage import (
    ORIGINS_FILE_NAME,
    compute_split_hash,
    find_test_objects,
    is_synthetic_name,
)
from axolotl_jax.data_pipeline.procedural import FIELD_SAMPLERS, sample_procedural_mesh
from axolotl_jax.data_pipeline.sources import MeshSource, find_mesh_sources
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import write_directory_atomically, write_json
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.mesh.textured_mesh import TexturedMesh

KIND = "set of derived meshes"  # the output type that is stored in the directory
SHAPE_TYPE_PROBABILITIES = {
    "stretched": 0.25,
    "joined": 0.1,
    "rounded": 0.18,
    "turned": 0.2,
    "creature": 0.19,
    "tool": 0.08,
}
MAX_READ_ATTEMPTS = 100


def write_synthetic_meshes(
    input_path: Path, output_directory: Path, mesh_count: int, validation_fraction: float, seed: int
) -> dict[str, int]:
    """Writes synthetic meshes as PLY files, and returns how many there are of each shape type.

    Args:
        input_path: The original meshes: a file, an archive or a directory.
        output_directory: Receives the files. It may be inside `input_path`.
        mesh_count: The number of files to write.
        validation_fraction: `PrepareConfig.validation_share`. No mesh is derived from a validation object.
        seed: Seeds each mesh, together with its index.
    """
    counts = dict.fromkeys(SHAPE_TYPE_PROBABILITIES, 0)
    origin_hashes = {}
    with (
        tempfile.TemporaryDirectory(prefix="axolotl-") as unpack_directory,
        write_directory_atomically(output_directory, KIND) as temporary_directory,
    ):
        all_sources, _ = find_mesh_sources(input_path, Path(unpack_directory))
        test_objects = find_test_objects(all_sources)
        sources = [
            source
            for source in all_sources
            if not source.unsupported_reason
            and not source.is_prerendered
            and not is_synthetic_name(source.name)
            and source.name not in test_objects
            and not source.path.resolve().is_relative_to(output_directory.resolve())
        ]
        for index in trange(mesh_count, desc="Generating", unit="mesh"):
            rng = np.random.default_rng([seed, index])
            shape_type = str(rng.choice(list(SHAPE_TYPE_PROBABILITIES), p=list(SHAPE_TYPE_PROBABILITIES.values())))
            file_name = f"{shape_type}-{index:06}.ply"
            if shape_type in FIELD_SAMPLERS:
                mesh = sample_procedural_mesh(rng, shape_type)
            elif shape_type == "joined":
                base, base_hash = _sample_training_mesh(rng, input_path, sources, validation_fraction)
                attachment, attachment_hash = _sample_training_mesh(rng, input_path, sources, validation_fraction)
                mesh = _join_meshes(rng, base, attachment)
                origin_hashes[file_name] = min(base_hash, attachment_hash)
            else:
                base, origin_hashes[file_name] = _sample_training_mesh(rng, input_path, sources, validation_fraction)
                mesh = _stretch_mesh(rng, base)
            _write_ply(temporary_directory / file_name, mesh)
            counts[shape_type] += 1
        write_json(temporary_directory / ORIGINS_FILE_NAME, origin_hashes)
    return counts


def _sample_training_mesh(
    rng: np.random.Generator, input_path: Path, sources: list[MeshSource], validation_fraction: float
) -> tuple[TexturedMesh, float]:
    """Returns a random mesh of `sources` that is readable and not held out, in the model frame, and its split hash."""
    indices = rng.permutation(len(sources))[:MAX_READ_ATTEMPTS]
    for index in indices:
        try:
            with sources[index].open() as path:
                mesh = read_mesh(path)
        except InputError:
            continue  # `axolotl prepare` reports unreadable files.
        split_hash = compute_split_hash(mesh)
        if split_hash >= validation_fraction:
            return mesh.normalize_to_model_frame()[0], split_hash
    raise InputError(
        f"each of the {len(indices)} mesh files tried is unreadable or held out for validation "
        f"(prepare.validation_share={validation_fraction:g})",
        path=input_path,
    )


def _stretch_mesh(rng: np.random.Generator, mesh: TexturedMesh) -> TexturedMesh:
    return replace(mesh, triangles=mesh.triangles * 2 ** rng.uniform(-0.8, 0.8, 3))


def _join_meshes(rng: np.random.Generator, base: TexturedMesh, attachment: TexturedMesh) -> TexturedMesh:
    """Returns `base` with a shrunken `attachment`, whose extreme vertex meets that of `base` in a random direction."""
    direction = np.eye(3)[rng.integers(3)] * rng.choice([-1, 1]) + rng.normal(0, 0.1, 3)
    triangles = attachment.triangles * rng.uniform(0.3, 0.8)
    base_vertices = base.triangles.reshape(-1, 3)
    attachment_vertices = triangles.reshape(-1, 3)
    base_contact = base_vertices[(base_vertices @ direction).argmax()] * 0.85
    attachment_contact = attachment_vertices[(attachment_vertices @ direction).argmin()]
    translation = base_contact - attachment_contact
    return TexturedMesh.concatenate([base, replace(attachment, triangles=triangles + translation)])


def _write_ply(path: Path, mesh: TexturedMesh) -> None:
    """Writes `mesh` with one color per face. Textures are discarded."""
    face_colors = (mesh.colors.mean(1).clip(0, 1) * 255).round().astype(np.uint8)
    trimesh.Trimesh(**trimesh.triangles.to_kwargs(mesh.triangles), face_colors=face_colors).export(path)

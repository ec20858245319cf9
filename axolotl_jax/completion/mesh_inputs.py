"""The steps of completion that apply only to a mesh input: keeping its faces, and transferring its colors."""

import numpy as np
from jaxtyping import Float, UInt8

from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Frame
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.source_reader import read_source_mesh
from axolotl_jax.mesh.assembly import SourceMesh
from axolotl_jax.mesh.proximity import sample_nearby_colors
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import Observation
from axolotl_jax.rendering.vertex_colors import inpaint_vertex_colors


def read_kept_mesh(source: Capture | Observation, max_face_count: int | None) -> SourceMesh:
    """Returns the mesh whose faces `keep_input` preserves.

    Raises:
        InputError: If `source` is not a mesh, or if only a part of it or fewer faces are requested.
    """
    if not isinstance(source, Capture) or source.mesh_path is None:
        raise InputError(
            "preserves the faces of a mesh, but this input has none; omit it to complete points, a splat or views",
            parameter="keep_input",
        )
    for name, value in (("faces", max_face_count), ("box", source.box), ("pick", source.pick)):
        if value is not None:
            raise InputError(f"preserves every face, so it cannot be combined with `{name}`", parameter="keep_input")
    return read_source_mesh(source.mesh_path)


def transfer_colors(
    mesh: TexturedMesh, vertices: Float[np.ndarray, "vertices 3"], frame: Frame
) -> UInt8[np.ndarray, "vertices 3"] | None:
    """Returns the sRGB color of `mesh` at each of the world `vertices`, or None if it has no colors.

    The colors of vertices that are far from it, measured in the model frame `frame`, are inpainted.
    """
    if mesh.is_untextured:
        return None
    points = frame.to_model(vertices)
    colors = sample_nearby_colors(mesh.transform_to_frame(frame), points)
    valid_mask = np.isfinite(colors[:, 0])
    return inpaint_vertex_colors(points, 255 * colors, valid_mask) if valid_mask.any() else None

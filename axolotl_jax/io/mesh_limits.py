"""The limits on the size of a mesh, which are checked before its arrays are allocated."""

from axolotl_jax.errors import InputError
from axolotl_jax.memory import check_memory

MAX_FACE_COUNT = 50_000_000
MAX_VERTEX_COUNT = 3 * MAX_FACE_COUNT
# Peak memory while a scene graph is flattened to a `TexturedMesh`.
BYTES_PER_FACE = 400
BYTES_PER_VERTEX = 50
BYTES_PER_INSTANCE = 5000


def check_mesh_size(face_count: int, vertex_count: int, instance_count: int = 1) -> None:
    """Raises `InputError` if the counts, summed over all instances of a scene, exceed the limits or the memory."""
    if face_count > MAX_FACE_COUNT:
        raise InputError(f"face count {face_count:,} exceeds the limit of {MAX_FACE_COUNT:,}")
    if vertex_count > MAX_VERTEX_COUNT:
        raise InputError(f"vertex count {vertex_count:,} exceeds the limit of {MAX_VERTEX_COUNT:,}")
    check_memory(
        BYTES_PER_FACE * face_count + BYTES_PER_VERTEX * vertex_count + BYTES_PER_INSTANCE * instance_count,
        f"a mesh of {face_count:,} faces and {vertex_count:,} vertices in {instance_count:,} instance(s)",
    )

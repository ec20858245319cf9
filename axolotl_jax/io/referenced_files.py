"""Lists the files that a mesh references, so that no output overwrites one of them."""

import re
from pathlib import Path

from axolotl_jax.errors import attribute_errors_to
from axolotl_jax.io.gltf_document import read_gltf_chunks
from axolotl_jax.io.obj import split_library_names
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.io.ply_header import read_ply_header
from axolotl_jax.io.text_files import decode_file_name, read_utf8

MTL_LIBRARY_PATTERN = re.compile(rb"mtllib[ \t]+([^\r\n]+)")
MTL_TEXTURE_PATTERN = re.compile(rb"(?i)(?:^|[\r\n])[ \t]*(?:map_\w+|bump|disp|decal|refl|norm)[ \t]+([^\r\n]+)")


def list_mesh_files(path: Path) -> list[Path]:
    """Returns `path` and its existing buffers, material libraries and textures, including those that are not read.

    For a file of any other format, the result is `[path]`.
    """
    resolver = AssetResolver(path)
    names: list[str] = []
    with attribute_errors_to(path):
        match path.suffix.lower():
            case ".gltf" | ".glb":
                content, _ = read_gltf_chunks(path)
                uris = (resource.get("uri") for key in ("buffers", "images") for resource in content.get(key, ()))
                names = [uri for uri in uris if uri and not uri.startswith("data:")]
            case ".ply":
                with path.open("rb") as file:
                    names = read_ply_header(file).texture_names
            case ".obj":
                for statement in dict.fromkeys(MTL_LIBRARY_PATTERN.findall(read_utf8(path))):
                    names += split_library_names(statement)
                for library_path in resolver.list_matching_files(names):
                    statements = MTL_TEXTURE_PATTERN.findall(read_utf8(library_path))
                    names += [decode_file_name(statement) for statement in statements]
    return [path, *resolver.list_matching_files(names)]

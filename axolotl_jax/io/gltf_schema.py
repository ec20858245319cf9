"""The types of the glTF 2.0 fields that this package reads. Other fields are passed to trimesh unvalidated."""

from typing import Annotated, Any, Literal, Required, TypedDict

import pydantic

type Index = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
type Vector2 = Annotated[list[float], pydantic.Field(min_length=2, max_length=2)]
type Vector3 = Annotated[list[float], pydantic.Field(min_length=3, max_length=3)]


class _MeshoptCompression(TypedDict, total=False):
    buffer: Required[Index]
    byteOffset: Index
    byteLength: Required[Index]
    byteStride: Required[Annotated[int, pydantic.Field(gt=0, le=256)]]
    count: Required[Index]
    mode: Required[Literal["ATTRIBUTES", "TRIANGLES", "INDICES"]]
    filter: str


class _BufferViewExtensions(TypedDict, total=False):
    EXT_meshopt_compression: _MeshoptCompression
    KHR_meshopt_compression: _MeshoptCompression


class _BufferView(TypedDict, total=False):
    buffer: Required[Index]
    byteOffset: Index
    byteLength: Required[Index]
    byteStride: Index
    extensions: _BufferViewExtensions


class _Resource(TypedDict, total=False):
    uri: str | None
    extensions: dict[str, dict[str, Any]]


class _SparseValues(TypedDict, total=False):
    bufferView: Required[Index]
    byteOffset: Index


class _SparseIndices(_SparseValues):
    componentType: Literal[5121, 5123, 5125]


class _Sparse(TypedDict):
    count: Index
    indices: _SparseIndices
    values: _SparseValues


class _Accessor(TypedDict, total=False):
    bufferView: Index
    byteOffset: Index
    componentType: Required[Literal[5120, 5121, 5122, 5123, 5125, 5126]]
    count: Required[Index]
    type: Required[Literal["SCALAR", "VEC2", "VEC3", "VEC4", "MAT2", "MAT3", "MAT4"]]
    sparse: _Sparse


class _Primitive(TypedDict, total=False):
    attributes: Required[dict[str, Index]]
    indices: Index
    material: Index
    mode: Index
    targets: list[dict[str, Index]]
    extensions: dict[str, Any]


class _Mesh(TypedDict, total=False):
    primitives: Required[list[_Primitive]]
    weights: list[float]


class _NodeExtensions(TypedDict, total=False):
    KHR_node_visibility: dict[str, Any]


class _Node(TypedDict, total=False):
    children: list[Index]
    mesh: Index
    skin: Index
    weights: list[float]
    matrix: Annotated[list[float], pydantic.Field(min_length=16, max_length=16)]
    rotation: Annotated[list[float], pydantic.Field(min_length=4, max_length=4)]
    scale: Vector3
    translation: Vector3
    extensions: _NodeExtensions


class _Skin(TypedDict, total=False):
    joints: Required[list[Index]]
    inverseBindMatrices: Index


class _TextureTransform(TypedDict, total=False):
    offset: Vector2
    rotation: float
    scale: Vector2


class _TextureExtensions(TypedDict, total=False):
    KHR_texture_transform: _TextureTransform


class _TextureInfo(TypedDict, total=False):
    extensions: _TextureExtensions


class _MetallicRoughness(TypedDict, total=False):
    baseColorTexture: _TextureInfo


class _SpecularGlossiness(TypedDict, total=False):
    diffuseTexture: _TextureInfo


class _MaterialExtensions(TypedDict, total=False):
    KHR_materials_pbrSpecularGlossiness: _SpecularGlossiness


class _Material(TypedDict, total=False):
    pbrMetallicRoughness: _MetallicRoughness
    extensions: _MaterialExtensions


class _Scene(TypedDict, total=False):
    nodes: list[Index]


class GltfSchema(TypedDict, total=False):
    """The top-level object of a glTF file."""

    accessors: list[_Accessor]
    buffers: list[_Resource]
    bufferViews: list[_BufferView]
    extensionsRequired: list[str]
    images: list[_Resource]
    materials: list[_Material]
    meshes: list[_Mesh]
    nodes: list[_Node]
    scene: Index
    scenes: list[_Scene]
    skins: list[_Skin]

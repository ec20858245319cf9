"""Times latent-to-mesh decoding against hy3dgen's three volume decoders.

Random weights encode no shape. Each query point therefore goes through the full-size network, and 0.001 of the output
is added to a steep truncated SDF of a real mesh. A steep field favors the peers, which refine wherever its magnitude
is below 0.95.
"""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
import trimesh
from jaxtyping import Float
from skimage.measure import marching_cubes
from torch import Tensor

from axolotl_jax.arrays import PyTree, pad_rows
from axolotl_jax.completion.latents import LARGE_QUERY_BATCH_SIZE, make_latent_field
from axolotl_jax.completion.meshing import MeshArrays, decode_mesh
from axolotl_jax.eval.metrics import score
from axolotl_jax.mesh.sdf import compute_sdf_grid
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.models.networks import Networks
from benchmarks.peers.torch_model import DEVICE, TorchLayers, to_numpy, to_tensor
from benchmarks.peers.weights import IS_CPU, TORCH_DTYPE, assert_close
from benchmarks.timing import TimingComparison, print_comparison, time_call

# Maps query points and the network's output at them to the benchmark's field.
type SdfBlender = Callable[[Tensor, Tensor], Tensor]

RESOLUTION = 384
BOUND = 1.01
NETWORK_OUTPUT_WEIGHT = 1e-3
CHUNK_SIZE = 4000 if DEVICE == "cpu" else 100_000
# On a CPU, the JAX decoder runs on about one in this many query points, and its time is extrapolated, as the peers' is.
JAX_POINT_INTERVAL = 20 if IS_CPU else 1


class PeerField:
    """hy3dgen's `geo_decoder`, blended with the SDF. On a CPU, the network runs once every `call_interval` calls."""

    def __init__(self, network: torch.nn.Module, blend_sdf: SdfBlender, call_interval: int) -> None:
        self.network = network
        self.blend_sdf = blend_sdf
        self.call_interval = call_interval if DEVICE == "cpu" else 1
        self.set_cross_attention_processor = network.set_cross_attention_processor
        self.call_count = 0
        self.requested_point_count = 0
        self.evaluated_point_count = 0
        self.network_seconds = 0.0

    def __call__(self, queries: Float[Tensor, "batch points 3"], latents: Tensor) -> Float[Tensor, "batch points 1"]:
        points = queries * (2 * BOUND / RESOLUTION) - BOUND
        values = torch.zeros_like(queries[..., :1])
        if self.call_count % self.call_interval == 0:
            elapsed_seconds, values = time_call(partial(self.network, queries=points, latents=latents.to(TORCH_DTYPE)))
            self.evaluated_point_count += values.numel()
            self.network_seconds += elapsed_seconds
        self.call_count += 1
        self.requested_point_count += values.numel()
        return self.blend_sdf(points, values)

    @property
    def skipped_seconds(self) -> float:
        """The extrapolated time of the network calls that were skipped."""
        return self.network_seconds * (self.requested_point_count / self.evaluated_point_count - 1)


def benchmark_decoding(
    config: ModelConfig, jax_params: PyTree, host_params: PyTree, mesh: TexturedMesh
) -> TimingComparison:
    """Prints the timing of one run against each hy3dgen decoder, and returns the comparison with the dense one.

    Args:
        config: The model config.
        jax_params: The VAE's inference parameters.
        host_params: The same parameters in float32, which are converted for PyTorch.
        mesh: The shape to decode.
    """
    vae_config = config.vae
    upstream = _import_upstream_autoencoders()
    torch_vae = upstream.ShapeVAE(
        num_latents=vae_config.tokens,
        embed_dim=vae_config.channels,
        width=vae_config.width,
        heads=vae_config.heads,
        num_decoder_layers=vae_config.decoder_depth,
        include_pi=False,
        qkv_bias=False,
        qk_norm=True,
    ).to(DEVICE, TORCH_DTYPE)
    load_result = torch_vae.load_state_dict(
        TorchLayers.from_flax(vae_config, host_params, TORCH_DTYPE).tensors, strict=False
    )
    assert not load_result.missing_keys
    rng = np.random.default_rng(0)
    latents = rng.standard_normal((1, vae_config.tokens, vae_config.channels), np.float32)
    make_jax_field = partial(make_latent_field, Networks.from_config(config).vae, jax_params, latents)
    blend_sdf = _make_sdf_blender(mesh)

    skipped_seconds = []

    def decode_with_jax() -> MeshArrays:
        network_field = make_jax_field()

        def query_field(points: np.ndarray) -> np.ndarray:
            batch_count = -(-len(points) // (JAX_POINT_INTERVAL * LARGE_QUERY_BATCH_SIZE))
            seconds, values = time_call(partial(network_field, points[: batch_count * LARGE_QUERY_BATCH_SIZE]))
            skipped_seconds.append(seconds * (len(points) / len(values) - 1))
            return to_numpy(blend_sdf(to_tensor(points), to_tensor(pad_rows(values, len(points)))))

        return decode_mesh(query_field, config.sampling, None)

    def decode_with_torch(decoder: Callable[..., Tensor], field: PeerField) -> MeshArrays:
        tokens = torch_vae(to_tensor(latents).to(TORCH_DTYPE)).float()
        # The hierarchical decoder rounds its cell size to an integer, so the bounds are given in cells.
        bounds = [0] * 3 + [RESOLUTION] * 3
        grid = to_numpy(decoder(tokens, field, bounds, CHUNK_SIZE, octree_resolution=RESOLUTION, enable_pbar=False)[0])
        vertices, faces = marching_cubes(grid, 0)[:2]
        is_finite_face = np.isfinite(vertices[faces]).all((1, 2))
        return vertices * (2 * BOUND / (len(grid) - 1)) - BOUND, faces[is_finite_face]

    # Warm up both batch sizes in JAX, and PyTorch's convolution library.
    probe_points = rng.uniform(-1, 1, (CHUNK_SIZE, 3)).astype(np.float32)
    cold_seconds, actual_values = time_call(lambda: make_jax_field()(probe_points))
    warm_seconds, _ = time_call(lambda: make_jax_field()(probe_points))
    make_jax_field()(probe_points[:1])
    torch.nn.functional.conv3d(*torch.ones(2, 1, 1, 3, 3, 3, device=DEVICE))

    torch_tokens = torch_vae(to_tensor(latents).to(TORCH_DTYPE))
    expected_values = torch_vae.geo_decoder(queries=to_tensor(probe_points)[None], latents=torch_tokens)
    assert_close(actual_values, to_numpy(expected_values).ravel(), 0.05)

    jax_seconds, actual_mesh = time_call(decode_with_jax)
    comparisons = []
    for decoder_name, decoder, call_interval, target_speedup in (
        ("dense", upstream.VanillaVolumeDecoder(), 3000, None),
        ("hierarchical", upstream.HierarchicalVolumeDecoding(), 100, 5),
        ("FlashVDM", upstream.FlashVDMVolumeDecoding(), 100, 2.5),  # Last, because it mutates the network.
    ):
        field = PeerField(torch_vae.geo_decoder, blend_sdf, call_interval)
        torch_seconds, expected_mesh = time_call(partial(decode_with_torch, decoder, field))
        assert score(_to_trimesh(*actual_mesh), _to_trimesh(*expected_mesh), icp=False)["f_score"] > 0.99
        times = np.array([[jax_seconds + sum(skipped_seconds), torch_seconds + field.skipped_seconds]])
        comparison = TimingComparison(times, (actual_mesh, expected_mesh), cold_seconds - warm_seconds)
        print_comparison(f"Latent to mesh at {RESOLUTION}", f"hy3dgen, {decoder_name}", comparison, target_speedup)
        comparisons.append(comparison)
    return comparisons[0]


def _make_sdf_blender(mesh: TexturedMesh) -> SdfBlender:
    sdf_grid = compute_sdf_grid(mesh.triangles * 0.98, 128)
    sdf_volume = to_tensor(sdf_grid.sdf / sdf_grid.cell_size, torch.float32).permute(2, 1, 0)[None, None]

    def blend_sdf(points: Tensor, network_values: Tensor) -> Tensor:
        normalized_points = (points / float(sdf_grid.node_coordinates[-1])).reshape(1, 1, 1, -1, 3)
        sdf = torch.nn.functional.grid_sample(sdf_volume, normalized_points, align_corners=True)
        return (2 * sdf.reshape(network_values.shape)).clamp(-1, 1) + NETWORK_OUTPUT_WEIGHT * network_values.float()

    return blend_sdf


def _to_trimesh(vertices: np.ndarray, faces: np.ndarray) -> trimesh.Trimesh:
    """Returns a mesh of the referenced vertices only, because hy3dgen's other vertices may be NaN."""
    return trimesh.Trimesh(**trimesh.triangles.to_kwargs(vertices[faces]), process=False)


def _import_upstream_autoencoders() -> ModuleType:
    """Returns hy3dgen's autoencoder module. Stubs replace its parent packages, which import diffusers and pymeshlab."""
    spec = importlib.util.find_spec("hy3dgen")
    if spec is None or spec.origin is None:
        raise SystemExit("hy3dgen is not installed; run `pip install --no-deps hy3dgen==2.0.2`")
    package_directory = Path(spec.origin).parent
    for package_name in "shapegen", "shapegen.models":
        package = ModuleType(package_name)
        package.__path__ = [str(package_directory.joinpath(*package_name.split(".")))]
        sys.modules[f"hy3dgen.{package_name}"] = package
    return importlib.import_module("hy3dgen.shapegen.models.autoencoders")

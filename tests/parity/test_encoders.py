"""Parity of the ShapeVAE, VecSetX and Hunyuan3D-Omni's point encoder with upstream's."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import KDTree

from axolotl_jax.geometry.marching_cubes import find_surface_cells, marching_cubes
from axolotl_jax.models import attention
from axolotl_jax.models.config import OmniConfig
from axolotl_jax.models.omni import OmniPointEncoder, compute_omni_point_features
from axolotl_jax.models.vae import ShapeVae
from axolotl_jax.models.vecset import VecSet
from axolotl_jax.weights.upstream_configs import infer_vecset_config, parse_vae_config


@pytest.mark.parametrize("case_name", ["vae", "vae_eps"])
def test_vae_matches_upstream(open_case, apply_with_intermediates, decode_dense_grid, monkeypatch, case_name):
    case = open_case(case_name)
    config = parse_vae_config(case.config)
    model = ShapeVae(config)
    params = case.load_params(config)
    bound_model = model.bind({"params": params})
    points = case["input_points"]
    query_indices = case["query_index"]
    posterior, get_encoder_output = apply_with_intermediates(model, params, points, query_indices, method="encode")
    kv_cache, get_decoder_output = apply_with_intermediates(model, params, case["latents"], method="decode")
    logits, get_field_output = apply_with_intermediates(model, params, kv_cache, case["queries"], method="query_field")
    query_points = np.take_along_axis(points, query_indices[..., None], 1)
    actual = {
        "query_points": query_points,
        "query_features": bound_model.compute_point_features(query_points),
        "tap.encoder.cross_attn": get_encoder_output("gather")[0],
        "tap.encoder.self_attn": get_encoder_output("encoder")[0][-1],
        "tap.encoder.ln_post": get_encoder_output("encoder_norm"),
        "tap.pre_kl": get_encoder_output("to_posterior"),
        "mean": posterior.mean,
        "logvar": posterior.log_variance,
        "tap.post_kl": get_decoder_output("from_latents"),
        "tap.transformer.resblocks.0.attn": get_decoder_output("trunk/attention")[0],
        "tap.transformer.resblocks.0": get_decoder_output("trunk")[0][0],
        "trunk": get_decoder_output("trunk")[0][-1],
        "tap.geo_decoder.query_proj": get_field_output("query_embedding"),
        "tap.geo_decoder.cross_attn_decoder": get_field_output("read")[0],
        "logits": logits,
    }
    if "sample" in case:
        monkeypatch.setattr(jax.random, "normal", lambda *_: case["posterior_noise"])
        actual["sample"] = posterior.sample(jax.random.key(0))
    case.assert_recorded_match(actual)
    if "grid_logits" in case:
        grids = decode_dense_grid(bound_model, case["latents"][:1], case["grid_logits"].shape[-1])
        case.assert_matches("grid_logits", grids)
        assert_mesh_matches(case, grids[0])


def assert_mesh_matches(case, grid):
    """Compares the vertices on grid edges and the face winding with upstream's marching cubes.

    Upstream scales its vertices by one cell too many, and triangulates some cells differently, with an interior vertex.
    """
    vertices, faces = marching_cubes(grid, find_surface_cells(grid))
    expected_vertices = (case["mesh_vertices"] + 1.01) / 2.02 * len(grid)
    distances, nearest_indices = KDTree(vertices).query(expected_vertices)
    is_on_grid_edge = (abs(expected_vertices - expected_vertices.round()) < 1e-4).sum(1) >= 2
    # `marching_cubes` keeps each vertex at least 0.01 cells from a grid node.
    assert distances[is_on_grid_edge].max() < 0.011
    assert len(set(nearest_indices[is_on_grid_edge])) == len(vertices)

    expected_faces = nearest_indices[case["mesh_faces"]]
    same_winding_count = len(to_oriented_face_set(faces) & to_oriented_face_set(expected_faces))
    opposite_winding_count = len(to_oriented_face_set(faces) & to_oriented_face_set(expected_faces[:, ::-1]))
    assert same_winding_count > 10 * opposite_winding_count + 10


def to_oriented_face_set(faces):
    return {tuple(np.roll(face, -face.argmin())) for face in faces}


@pytest.mark.parametrize("case_name", ["vecsetx_point_nb", "vecsetx_learnable_nb", "vecsetx_learnable", "vecsetx_eps"])
def test_vecset_matches_upstream(open_case, apply_with_intermediates, monkeypatch, case_name):
    case = open_case(case_name)
    fourier_basis = case.weights.pop("point_embed.basis").read()
    np.testing.assert_allclose(fourier_basis, np.kron(np.eye(3), np.pi * 2.0 ** np.arange(8)), rtol=1e-6)
    config = replace(
        infer_vecset_config(case.weights),
        heads=case.config["dim"] // case.config["dim_head"],
        tokens=case.config["num_latents"],
    )
    model = VecSet(config)
    params = case.load_params(config)

    def compute_outputs():
        query_indices = case["query_index"] if config.queries == "points" else None
        latents, get_encoder_output = apply_with_intermediates(
            model, params, case["points"], None, query_indices, method="encode"
        )
        tokens, get_decoder_output = apply_with_intermediates(model, params, latents, method="decode_latents")
        sdf, get_field_output = apply_with_intermediates(model, params, tokens, case["queries"], method="query_field")
        return {
            "encoded": latents,
            "learned": tokens,
            "sdf": sdf,
            "tap.point_embed": get_encoder_output("embedding"),
            "tap.cross_attend_blocks.0": get_encoder_output("gather/attention"),
            "tap.cross_attend_blocks.1": get_encoder_output("gather/mlp"),
            "tap.layers.0.0": get_decoder_output("trunk/attention")[0],
            "tap.layers.0.1": get_decoder_output("trunk/mlp")[0],
            "tap.decoder_cross_attn": get_field_output("read"),
        }

    case.assert_recorded_match(compute_outputs())

    compute_float32_attention = attention.compute_attention

    def compute_bfloat16_attention(queries, keys, values, mask):
        return round_to_bfloat16(compute_float32_attention(*map(round_to_bfloat16, (queries, keys, values)), mask))

    monkeypatch.setattr(attention, "compute_attention", compute_bfloat16_attention)
    for name, actual in compute_outputs().items():
        if f"bf16_attention.{name}" in case:
            case.assert_matches(f"bf16_attention.{name}", actual, tolerance=4e-3)


def round_to_bfloat16(x):
    return jax.lax.reduce_precision(x, jnp.finfo(jnp.bfloat16).nexp, jnp.finfo(jnp.bfloat16).nmant)


def test_omni_point_encoder_matches_upstream(open_case, apply_with_intermediates):
    case = open_case("omni_points")
    config = OmniConfig(case.config["width"], octaves=case.config["num_freqs"])
    tokens, _ = apply_with_intermediates(OmniPointEncoder(config), case.load_params(config), case["points"])
    case.assert_matches("tap.pe", compute_omni_point_features(case["points"], config.octaves))
    case.assert_matches("tap.linear", tokens[:, : case["points"].shape[1]])
    case.assert_matches("context", np.concatenate([case["image_tokens"], tokens], 1))

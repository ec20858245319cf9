"""Encodes views and points into the DiT's condition tokens (sections 3.1.1 to 3.1.3)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Float

from axolotl_jax.errors import InputError
from axolotl_jax.models.config import ConditionerConfig
from axolotl_jax.models.dense_matmul import dense_dot_general
from axolotl_jax.models.dino import Dino
from axolotl_jax.models.dit import Context
from axolotl_jax.models.inputs import Conditions
from axolotl_jax.models.omni import OmniPointEncoder
from axolotl_jax.models.spatial_attention import TokenPositions, make_anchor_grid
from axolotl_jax.models.vecset import CUBE_TO_BALL, VecSet
from axolotl_jax.plugins import CONDITION_ENCODERS
from axolotl_jax.sharding import constrain_activations

# PyTorch's default initializer for a linear layer: Kaiming uniform with a = √5 (section 4.1.2).
KAIMING_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class GatedFusion(nn.Module):
    """The gated FFN (SwiGLU) of Equation 3, plus a learned modality embedding (section 3.1.3).

    With `is_residual`, it adds its input and is initialized to the identity.
    """

    hidden_width: int
    width: int
    dtype: str
    is_residual: bool = False

    @nn.compact
    def __call__(self, x: Float[jax.Array, "batch tokens any"]) -> Float[jax.Array, "batch tokens width"]:
        def make_linear(name: str, width: int, kernel_init: nn.initializers.Initializer = KAIMING_UNIFORM) -> nn.Dense:
            return nn.Dense(
                width,
                use_bias=False,
                dtype=self.dtype,
                kernel_init=kernel_init,
                dot_general=dense_dot_general,
                name=name,
            )

        x = constrain_activations(x)
        hidden = nn.silu(make_linear("gate", self.hidden_width)(x)) * make_linear("up", self.hidden_width)(x)
        hidden = constrain_activations(hidden, shard_channels=True)
        output = make_linear("down", self.width, _select_initializer(self.is_residual, KAIMING_UNIFORM))(hidden)
        modality_init = _select_initializer(self.is_residual, nn.initializers.normal(self.width**-0.5))
        output += self.param("modality", modality_init, (self.width,)).astype(self.dtype)
        return output + x if self.is_residual else output


class Conditioner(nn.Module):
    """The multi-modal condition encoder. Its tokens have `width` channels."""

    config: ConditionerConfig
    width: int
    dtype: str = "float32"

    @nn.compact
    def __call__(self, conditions: Conditions) -> Context:
        """Returns the concatenated point, view, custom and Omni tokens of a batch of `conditions`, with their mask."""
        contexts = []
        if self.config.points:
            contexts.append(self._encode_points(conditions))
        if conditions.images.shape[1]:
            contexts.append(self._encode_views(conditions))
        contexts += [self._encode_custom(name, conditions) for name in self.config.custom_encoders]
        if self.config.omni_points:
            contexts.append(self._encode_omni_points(conditions))
        context = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, 1), *contexts)
        is_anchored = self.config.points and self.config.points.reach
        return context if is_anchored else context._replace(positions=None)

    def _encode_custom(self, name: str, conditions: Conditions) -> Context:
        """Returns the tokens of the registered encoder `name`. By default they are all valid, and at the origin."""
        encoder_class = CONDITION_ENCODERS.get_implementation(name)
        tokens, mask, positions = encoder_class(width=self.width, dtype=self.dtype, name=f"custom_{name}")(conditions)
        batch_size = len(conditions.view_mask)
        if tokens.ndim != 3 or tokens.shape[::2] != (batch_size, self.width):
            raise InputError(
                f"the condition encoder {name!r} must return tokens of shape ({batch_size}, N, {self.width}), "
                f"got {tokens.shape}"
            )
        zeros = jnp.zeros((*tokens.shape[:2], 3))
        points, directions = positions or TokenPositions(zeros)
        return Context(
            tokens.astype(self.dtype),
            jnp.broadcast_to(True if mask is None else mask, tokens.shape[:2]),
            TokenPositions(zeros + points, zeros if directions is None else zeros + directions),
        )

    def _encode_omni_points(self, conditions: Conditions) -> Context:
        assert self.config.omni_points
        point_mask = conditions.point_mask
        encoder = OmniPointEncoder(self.config.omni_points, self.dtype, name="omni_points")
        tokens = encoder(jnp.where(point_mask[..., None], conditions.points, 0))
        signal_token_count = tokens.shape[1] - point_mask.shape[1]
        mask = jnp.pad(point_mask, ((0, 0), (0, signal_token_count)), constant_values=True)
        zeros = jnp.zeros((*mask.shape, 3))
        return Context(tokens, mask, TokenPositions(zeros, zeros))

    def _encode_points(self, conditions: Conditions) -> Context:
        """Returns the tokens of the geometry encoding (section 3.1.2)."""
        assert self.config.points
        encoder = VecSet(self.config.points, self.dtype, name="point_encoder")
        points = jnp.where(conditions.point_mask[..., None], conditions.points, 0) * CUBE_TO_BALL
        tokens = self._apply_fusion("point_fusion", encoder.encode(points, conditions.point_mask))
        mask = jnp.broadcast_to(conditions.point_mask.any(1, keepdims=True), tokens.shape[:2])
        if conditions.carving_features is not None:
            features = conditions.carving_features.reshape(*tokens.shape[:2], -1)
            # A zero-initialized residual, so that a model trained without carving can be fine-tuned with it.
            projection = nn.Dense(
                self.width, use_bias=False, dtype=self.dtype, kernel_init=nn.initializers.zeros, name="carving"
            )
            tokens = jnp.where(mask[..., None], tokens, 0) + projection(features * self.config.carving**-1.5)
            mask |= conditions.view_mask.any(1, keepdims=True)
        zeros = jnp.zeros((*mask.shape, 3))
        token_points = zeros + make_anchor_grid(mask.shape[1]) if self.config.points.reach else zeros
        return Context(tokens, mask, TokenPositions(token_points, zeros))

    def _encode_views(self, conditions: Conditions) -> Context:
        """Returns the tokens of the visual encoding (section 3.1.1)."""
        config = self.config
        batch_size, view_count = conditions.view_mask.shape
        images = conditions.images.reshape(batch_size * view_count, *conditions.images.shape[2:]) / np.float32(255)
        features = Dino(config.images, self.dtype, name="image_encoder")(images)
        features = features.reshape(batch_size, view_count, *features.shape[1:])

        # The class token has no pixels. It gets the view's mean ray, and is valid if any patch is.
        rays = jnp.concatenate([conditions.rays.mean(2, keepdims=True), conditions.rays], 2)
        token_mask = jnp.concatenate([conditions.patch_mask.any(2, keepdims=True), conditions.patch_mask], 2)
        mask = (token_mask | (not config.masking)) & conditions.view_mask[..., None]

        feature_width = config.images.width
        if config.camera_code == "plucker":
            kernel_init = _select_initializer(config.warm_start, KAIMING_UNIFORM)
            projection = nn.Dense(feature_width, kernel_init=kernel_init, precision="highest", name="camera_code")
            features += projection(rays).astype(self.dtype)
        elif config.camera_code == "per_view":
            embedding_init = _select_initializer(config.warm_start, nn.initializers.normal(self.width**-0.5))
            view_embeddings = self.param("view_codes", embedding_init, (config.views, 1, feature_width))
            features += view_embeddings[:view_count].astype(self.dtype)
        tokens = self._apply_fusion("view_fusion", features.reshape(batch_size, -1, feature_width), config.warm_start)
        return Context(tokens, mask.reshape(batch_size, -1), _convert_plucker_rays(rays.reshape(batch_size, -1, 6)))

    def _apply_fusion(
        self, name: str, tokens: Float[jax.Array, "batch tokens any"], is_residual: bool = False
    ) -> Float[jax.Array, "batch tokens width"]:
        if not self.config.fusion_width:
            return tokens
        return GatedFusion(self.config.fusion_width, self.width, self.dtype, is_residual, name=name)(tokens)


def _select_initializer(use_zeros: bool, default: nn.initializers.Initializer) -> nn.initializers.Initializer:
    return nn.initializers.zeros if use_zeros else default


def _convert_plucker_rays(rays: Float[jax.Array, "batch tokens 6"]) -> TokenPositions:
    """Returns each ray's closest point to the origin and its unit direction, from its (moment, direction)."""
    norms = jnp.maximum(jnp.linalg.norm(rays[..., 3:], axis=-1)[..., None], 1e-6)
    moments, directions = jnp.split(rays / norms, 2, -1)
    return TokenPositions(jnp.cross(directions, moments), directions)

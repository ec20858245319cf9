"""DINOv2, the image encoder (section 3.1.1)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Float

from axolotl_jax.arrays import IMAGENET_MEAN, IMAGENET_STD, Array, PyTree
from axolotl_jax.models.attention import BlockConfig
from axolotl_jax.models.config import DinoConfig
from axolotl_jax.models.layers import TransformerBlock, scan_blocks


class Dino(nn.Module):
    """The DINOv2 vision transformer (ViT)."""

    config: DinoConfig
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Float[Array, "batch size size 3"]) -> Float[jax.Array, "batch tokens width"]:
        """Returns the class token, then the patch tokens in row-major order, for RGB `images` in [0, 1]."""
        config = self.config
        grid_size = config.grid_size
        patch_size = config.patch_size
        block_config = BlockConfig(config.width, config.heads, self.dtype, qkv_bias=True, use_layer_scale=True)
        embedding_init = nn.initializers.normal(0.02)
        class_token = self.param("class_token", embedding_init, (1, config.width))
        position_embeddings = self.param("positions", embedding_init, (1 + grid_size**2, config.width))
        # Unused. It exists so that the released checkpoint maps one to one to these parameters.
        self.param("mask_token", nn.initializers.zeros, (1, config.width))

        pixels = (images - IMAGENET_MEAN) / IMAGENET_STD
        patches = pixels.reshape(-1, grid_size, patch_size, grid_size, patch_size, 3).swapaxes(2, 3)
        x = nn.Dense(config.width, dtype=self.dtype, name="embedding")(patches.reshape(len(images), grid_size**2, -1))
        x = jnp.concatenate([jnp.broadcast_to(class_token, (len(x), 1, config.width)), x], 1) + position_embeddings
        blocks = scan_blocks(TransformerBlock, block_config, config.depth)(block_config, name="blocks")
        x, _ = blocks(x.astype(self.dtype), None, None)
        return nn.LayerNorm(block_config.norm_epsilon, self.dtype, name="norm")(x)


def interpolate_position_embeddings(params: PyTree, config: DinoConfig) -> PyTree:
    """Returns `params` with position embeddings for `config.image_size`, by DINOv2's own bicubic interpolation."""
    class_embedding, patch_embeddings = np.split(np.asarray(params["positions"], np.float32), [1])
    patch_count, width = patch_embeddings.shape
    source_grid_size = round(patch_count**0.5)
    resized_embeddings = jax.image.resize(
        patch_embeddings.reshape(source_grid_size, source_grid_size, width),
        (config.grid_size, config.grid_size, width),
        jax.image.ResizeMethod.CUBIC_PYTORCH,
        antialias=False,
    )
    return params | {"positions": np.concatenate([class_embedding, np.reshape(resized_embeddings, (-1, width))])}

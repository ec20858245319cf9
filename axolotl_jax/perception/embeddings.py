"""Image embeddings from DINOv3, DINOv2 or another transformers backbone."""

from collections.abc import Callable

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from axolotl_jax.arrays import IMAGENET_MEAN, IMAGENET_STD
from axolotl_jax.errors import InputError
from axolotl_jax.perception.loading import load_pretrained, to_tensor

type Embedder = Callable[[UInt8[np.ndarray, "images size size 3"]], Float[np.ndarray, "images width"]]

# A multiple of both patch sizes, 14 and 16.
INPUT_SIZE = 224


def load_embedder(name: str) -> Embedder:
    """Returns a function that maps square RGB images to pooled embeddings, on the accelerator if there is one.

    Args:
        name: The Hugging Face Hub ID or the local directory of an image encoder.
    """
    model = load_pretrained("AutoModel", name, "an image encoder")
    if model.main_input_name != "pixel_values":
        raise InputError(f"is not an image encoder: its input is {model.main_input_name}, not pixel_values", path=name)

    def embed_images(images: UInt8[np.ndarray, "images size size 3"]) -> Float[np.ndarray, "images width"]:
        # Preprocessed here, because the model's own processor would crop the object.
        resized = np.stack(
            [cv2.resize(image, (INPUT_SIZE, INPUT_SIZE), interpolation=cv2.INTER_AREA) for image in images]
        )
        normalized = (resized / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD
        pixel_values = to_tensor(normalized.transpose(0, 3, 1, 2), model)
        return model(pixel_values=pixel_values).pooler_output.flatten(1).float().cpu().numpy()

    return embed_images

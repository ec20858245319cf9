"""The step from a capture to an observation, shared by completion, `inspect`, the viewer and the baselines."""

from collections.abc import Callable
from typing import NamedTuple

from axolotl_jax.geometry import Frame
from axolotl_jax.io.capture import Capture
from axolotl_jax.observation import Observation
from axolotl_jax.scene.scene import Scene

# In pixels. Refinement and the fit metrics use a higher resolution than a small model's image encoder.
MIN_VIEW_SIZE = 256
# The number of views that locate the object, even for a model that is conditioned on fewer.
MIN_VIEW_COUNT = 6


class ObservedScene(NamedTuple):
    """A scene, the transform from the world to its model frame, and its observation in that frame."""

    scene: Scene
    frame: Frame
    observation: Observation

    @classmethod
    def from_scene(cls, scene: Scene, frame: Frame | None = None, image_size: int = MIN_VIEW_SIZE) -> ObservedScene:
        """Observes `scene` in `frame`, by default its initial frame, with views of `image_size` pixels square."""
        frame = scene.estimate_initial_frame() if frame is None else frame
        return cls(scene, frame, scene.make_observation(frame, image_size))


def observe_capture(
    capture: Capture,
    up: str | None = None,
    front: str | None = None,
    *,
    denoising: bool,
    view_count: int = MIN_VIEW_COUNT,
    image_size: int = MIN_VIEW_SIZE,
    estimate_frame: Callable[[Scene, int], Frame] | None = None,
) -> ObservedScene:
    """Selects the object and the views of `capture`, and returns them in the model frame.

    Args:
        capture: The user's input.
        up: The vertical world axis, such as "+z". Estimated if None.
        front: The world axis that the object faces. Estimated if None.
        denoising: Whether to denoise the object's depth.
        view_count: The number of views to keep. It is raised to `MIN_VIEW_COUNT`.
        image_size: The side of the rectified views in pixels. It is raised to `MIN_VIEW_SIZE`.
        estimate_frame: Returns the model frame, given the scene and the image size. By default it is the scene's
            initial frame, which requires no model.
    """
    scene = Scene.from_capture(capture, max(view_count, MIN_VIEW_COUNT), up, denoising, front)
    image_size = max(image_size, MIN_VIEW_SIZE)
    return ObservedScene.from_scene(scene, estimate_frame(scene, image_size) if estimate_frame else None, image_size)

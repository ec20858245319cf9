"""The configuration of a sweep: an evaluation of one method on every object of a test set, in every scenario."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic

from axolotl_jax.eval.metrics import MAX_SAMPLE_COUNT
from axolotl_jax.eval.protocol import Scenario
from axolotl_jax.models.config import SamplingConfig
from axolotl_jax.schema import NonNegativeInt, diff_fields, make_overrides_dataclass

if TYPE_CHECKING:
    from axolotl_jax.completion.model import Model


@dataclass(frozen=True)
class SamplingOverrides(make_overrides_dataclass(SamplingConfig)):  # type: ignore[misc]
    """Overrides of a model's `SamplingConfig`. A field that is None retains the model's value."""

    preset: str | None = None
    """The name of a sampling preset, such as `fast`. It lowers `steps` if that is above the preset's."""

    def apply_to(self, model: Model) -> Model:
        """Returns `model` with the fields that are not None as its sampling settings."""
        overrides = {name: value for name, value in asdict(self).items() if value is not None}
        steps = overrides.pop("steps", model.config.sampling.steps)
        return model.with_sampling(steps=steps).with_sampling(**overrides)


@dataclass(frozen=True)
class SweepConfig:
    """The scenarios of a sweep, and how predictions are sampled and scored."""

    scenarios: dict[str, Scenario]
    """The test conditions, by name."""
    samples: Annotated[int, pydantic.Field(gt=0, le=MAX_SAMPLE_COUNT)]
    """The number of points sampled on each surface for scoring."""
    icp: bool
    """Whether the main columns are the scores after ICP. The results include both variants."""
    image_size: Annotated[int, pydantic.Field(gt=0, le=4096)]
    """The width and height of the rendered views, in pixels."""
    sampling: SamplingOverrides = SamplingOverrides()
    """Overrides of the model's sampling settings."""
    own_boxes: bool = False
    """Whether each prediction is normalized by its own bounding box before scoring (section 4.2.2)."""
    round_trip: bool = False
    """Whether to score the autoencoder's reconstruction of the ground truth, an upper bound for the model."""
    up: Literal["+y", "-y", "+z", "-z", "+x", "-x"] = "+y"
    """The up axis of the test meshes."""
    seed: NonNegativeInt = 0
    """The seed of the cameras, occluders, noise and sampling."""

    pictures: NonNegativeInt = 12
    """The number of figures per scenario in the report. Does not affect the scores."""
    batch_size: Annotated[int, pydantic.Field(ge=0, le=1024)] = 0
    """The number of objects evaluated concurrently on a host; 0 means two sampler batches per device."""

    def __post_init__(self) -> None:
        if not self.scenarios:
            raise ValueError("scenarios is empty, expected at least one scenario")
        sorted_scenarios = dict(sorted(self.scenarios.items(), key=lambda item: item[1].position))
        object.__setattr__(self, "scenarios", sorted_scenarios)

    def diff_case_fields(self, other: SweepConfig) -> list[str]:
        """Returns the fields that differ in `other` and change a method's input, in the scenarios that both have."""
        common_names = self.scenarios.keys() & other.scenarios

        def get_case_fields(config: SweepConfig) -> dict[str, Any]:
            scenarios = {name: config.scenarios[name].case_fields for name in common_names}
            return {"scenarios": scenarios, "image_size": config.image_size, "up": config.up, "seed": config.seed}

        return diff_fields(get_case_fields(self), get_case_fields(other))

    def diff_scoring_fields(self, other: SweepConfig) -> list[str]:
        """Returns the fields that differ in `other` and change how a prediction is scored."""
        return [name for name in ("samples", "icp", "own_boxes") if getattr(self, name) != getattr(other, name)]

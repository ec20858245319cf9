"""The configuration of the model family. `paper`, `nano` and `tiny` differ only in these fields.

Each `reach` field holds one spatial attention bandwidth per head, in model frame units. Setting it makes the network
*anchored*: its tokens lie on a fixed grid and attend locally (see `spatial_attention`).

Field names and `Literal` values are stored in `config.json` and must not be renamed.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic

from axolotl_jax.schema import Fraction, NonNegativeInt, PositiveFloat, PositiveInt

type Bandwidths = tuple[PositiveFloat, ...]
type Solver = Literal["euler", "multistep"]


def _validate_head_count(width: int, head_count: int) -> None:
    if width % head_count:
        raise ValueError(f"width must be divisible by heads, got width={width} and heads={head_count}")


def _validate_anchoring(head_count: int, token_count: int, **bandwidth_fields: Bandwidths) -> None:
    """Raises ValueError unless all `bandwidth_fields` are empty, or all are complete and the tokens fill a grid."""
    if not any(bandwidth_fields.values()):
        return
    for name, bandwidths in bandwidth_fields.items():
        if len(bandwidths) != head_count:
            raise ValueError(f"{name} must have one value for each of the {head_count} heads, got {len(bandwidths)}")
    if round(token_count ** (1 / 3)) ** 3 != token_count:
        raise ValueError(f"tokens of an anchored network must be a perfect cube, got {token_count}")


@dataclass(frozen=True)
class VaeConfig:
    """The shape autoencoder (ShapeVAE)."""

    tokens: PositiveInt
    """Number of latent tokens."""
    channels: PositiveInt
    """Channels per latent token."""
    width: PositiveInt
    """Hidden width of the transformer."""
    heads: PositiveInt
    """Number of attention heads."""
    encoder_depth: PositiveInt
    """Number of self-attention blocks in the encoder."""
    decoder_depth: PositiveInt
    """Number of self-attention blocks in the decoder."""
    input_points: PositiveInt
    """Number of surface points that the encoder takes."""
    octaves: PositiveInt = 8
    """Number of Fourier feature frequencies per coordinate."""
    latent_scale: PositiveFloat = 1.0
    """Factor from the VAE's latents to the flow model's."""
    truncation: PositiveFloat = 0.12
    """Signed distance at which the truncated SDF training target reaches ±1, in model frame units."""
    encoder_reach: Bandwidths = ()
    """Per-head bandwidth of the encoder's cross-attention to surface points; empty for global attention."""
    trunk_reach: Bandwidths = ()
    """Per-head bandwidth of self-attention in the encoder and the decoder; empty for global attention."""
    decoder_reach: Bandwidths = ()
    """Per-head bandwidth of the cross-attention from query points to latent tokens; empty for global attention."""
    sharp_edge_points: NonNegativeInt = 0
    """Number of additional points on sharp edges that an upstream encoder expects; above 0, only decoding works."""

    def __post_init__(self) -> None:
        _validate_head_count(self.width, self.heads)
        _validate_anchoring(
            self.heads,
            self.tokens,
            encoder_reach=self.encoder_reach,
            trunk_reach=self.trunk_reach,
            decoder_reach=self.decoder_reach,
        )


@dataclass(frozen=True)
class DitConfig:
    """The diffusion transformer (DiT)."""

    tokens: PositiveInt
    """Number of latent tokens; must equal `vae.tokens`."""
    channels: PositiveInt
    """Channels per latent token; must equal `vae.channels`."""
    context_width: PositiveInt
    """Channels per condition token."""
    width: PositiveInt
    """Hidden width of the transformer."""
    heads: PositiveInt
    """Number of attention heads."""
    depth: PositiveInt
    """Number of blocks."""
    expert_blocks: NonNegativeInt = 0
    """Number of final blocks that have a mixture of experts (MoE) instead of an MLP."""
    experts: PositiveInt = 8
    """Number of routed experts per MoE block."""
    experts_per_token: PositiveInt = 2
    """Number of experts that the MoE router selects per token (top-k)."""
    self_reach: Bandwidths = ()
    """Per-head bandwidth of self-attention; empty for global attention."""
    cross_reach: Bandwidths = ()
    """Per-head bandwidth of the cross-attention to the rays of image patches; empty for global attention."""

    def __post_init__(self) -> None:
        _validate_head_count(self.width, self.heads)
        _validate_anchoring(self.heads, self.tokens, self_reach=self.self_reach, cross_reach=self.cross_reach)
        if self.experts_per_token > self.experts:
            raise ValueError(f"experts_per_token must be at most experts={self.experts}, got {self.experts_per_token}")


@dataclass(frozen=True)
class DinoConfig:
    """The image encoder (DINOv2)."""

    width: PositiveInt
    """Hidden width of the transformer."""
    heads: PositiveInt
    """Number of attention heads."""
    depth: PositiveInt
    """Number of blocks."""
    image_size: PositiveInt
    """Height and width of the input image, in pixels; a multiple of `patch_size`."""
    patch_size: PositiveInt = 14
    """Height and width of a patch, in pixels."""

    def __post_init__(self) -> None:
        _validate_head_count(self.width, self.heads)
        if self.image_size % self.patch_size:
            raise ValueError(f"image_size must be a multiple of patch_size={self.patch_size}, got {self.image_size}")

    @property
    def grid_size(self) -> int:
        """The number of patches along each image axis."""
        return self.image_size // self.patch_size


@dataclass(frozen=True)
class VecSetConfig:
    """The point encoder (VecSetX)."""

    tokens: PositiveInt
    """Number of output tokens."""
    width: PositiveInt
    """Hidden width of the transformer."""
    heads: PositiveInt
    """Number of attention heads."""
    depth: NonNegativeInt
    """Number of self-attention blocks in the decoder, which conditioning does not use."""
    input_points: PositiveInt
    """Number of input points; a point cloud is downsampled or padded to it."""
    channels: PositiveInt | None
    """Channels per token in the bottleneck; None for no bottleneck."""
    queries: Literal["learnable", "points"] = "learnable"
    """The encoder's queries: learned embeddings, or input points chosen by farthest point sampling."""
    octaves: PositiveInt = 8
    """Number of Fourier feature frequencies per coordinate."""
    reach: Bandwidths = ()
    """Per-head bandwidth of the cross-attention to input points; empty for global attention."""

    def __post_init__(self) -> None:
        _validate_head_count(self.width, self.heads)
        _validate_anchoring(self.heads, self.tokens, reach=self.reach)


@dataclass(frozen=True)
class OmniConfig:
    """Hunyuan3D-Omni's point encoder."""

    width: PositiveInt
    """Channels per output token."""
    input_points: PositiveInt = 2048
    """Number of input points; a point cloud is downsampled or padded to it."""
    octaves: PositiveInt = 8
    """Number of Fourier feature frequencies per coordinate."""


@dataclass(frozen=True)
class RecenteringConfig:
    """Hunyuan3D's image preprocessing, which crops to the object and centers it."""

    size: PositiveInt = 512
    """Height and width of the recentered image, in pixels."""
    border: Fraction = 0.15
    """Total margin around the object, as a fraction of the image size."""


@dataclass(frozen=True)
class ConditionerConfig:
    """The condition encoder (section 3.1)."""

    images: DinoConfig
    """The image encoder."""
    points: VecSetConfig | None
    """The point encoder; None for no VecSetX tokens."""
    fusion_width: PositiveInt | None
    """Hidden width of the gated FFNs (Equation 3); None passes the encoders' tokens to the DiT unchanged."""
    views: PositiveInt = 6
    """Maximum number of views."""
    camera_code: Literal["plucker", "per_view", "none"] = "plucker"
    """The camera embedding: Plücker rays (Equation 1), a learned embedding per view index, or none."""
    masking: bool = True
    """Whether cross-attention masks the patches that contain unknown pixels (Equation 2)."""
    frozen_encoders: bool = True
    """Whether training freezes the image encoder and the point encoder."""
    omni_points: OmniConfig | None = None
    """Hunyuan3D-Omni's point encoder, as an alternative to `points`."""
    recentring: RecenteringConfig | None = None
    """Hunyuan3D's recentering of each image; None to disable it."""
    warm_start: bool = False
    """Whether the new layers on image tokens are zero-initialized residuals, which preserves a pretrained DiT."""
    optional_cameras: bool = False
    """Whether the model was also trained on unposed views, and so accepts images without cameras."""
    carving: NonNegativeInt = 0
    """Cells per axis of the space carving grid around each anchor; 0 for no carving features."""
    full_precision: bool = True
    """Whether the conditioner computes in exact float32 instead of `ModelConfig.dtype`, in training and in sampling."""
    custom_encoders: tuple[str, ...] = ()
    """Names of registered condition encoders, whose tokens are appended to the others."""

    def __post_init__(self) -> None:
        if self.points and self.omni_points:
            raise ValueError("points and omni_points are mutually exclusive, but both are set")
        if self.carving and not (self.points and self.points.reach and self.fusion_width):
            raise ValueError(
                f"carving={self.carving} requires an anchored point encoder (points.reach) and a fusion_width"
            )
        if self.recentring and (self.masking or self.camera_code == "plucker"):
            raise ValueError(
                "recentring moves pixels, so it requires masking=False and a camera_code other than 'plucker', "
                f"got masking={self.masking} and camera_code={self.camera_code!r}"
            )

    @property
    def uses_cameras(self) -> bool:
        """Whether image tokens are conditioned on their camera's rays."""
        return self.camera_code == "plucker"

    @property
    def uses_points(self) -> bool:
        """Whether the conditioner has a point encoder."""
        return self.input_points > 0

    @property
    def input_points(self) -> int:
        """The number of points that the point encoder takes, or 0 if there is none."""
        encoder_config = self.points or self.omni_points
        return encoder_config.input_points if encoder_config else 0


@dataclass(frozen=True)
class FlowConfig:
    """The flow-matching objective. The defaults are Hunyuan3D's; the others help small models trained from scratch."""

    prediction: Literal["velocity", "clean"] = "velocity"
    """What the DiT predicts: the velocity, or the clean latents."""
    logit_normal: tuple[float, float] | None = None
    """Mean and standard deviation of logit(t) for training timesteps; None for uniform timesteps."""
    pure_noise_share: Fraction = 0.0
    """Probability that a training timestep is set to t = 0, which is pure noise."""
    late_floor: Fraction = 0.0
    """Velocity errors are scaled by (1 − t) / `late_floor` where that is below 1; 0 for no weighting."""


@dataclass(frozen=True)
class SamplingConfig:
    """Sampling and mesh extraction. The defaults are the paper's."""

    steps: Annotated[int, pydantic.Field(ge=2)] = 50
    """Number of timesteps from 0 to 1 inclusive; the DiT is evaluated at each but the last."""
    solver: Solver = "euler"
    """The ODE solver: Euler, or second-order Adams-Bashforth (`multistep`)."""
    guidance: float = 5.0
    """Classifier-free guidance scale; 1 disables guidance."""
    guidance_interval: tuple[Fraction, Fraction] = (0.0, 1.0)
    """Timesteps between which guidance applies, where 0 is noise and 1 is data."""
    resolution: Annotated[int, pydantic.Field(ge=8, le=1024)] = 384
    """Cells per axis of the marching cubes grid."""
    bound: PositiveFloat = 1.01
    """Half-width of the marching cubes grid, in model frame units."""
    refinement_steps: NonNegativeInt = 0
    """Optimizer steps that fit the sampled latents to the observation."""
    steering_steps: NonNegativeInt = 0
    """Refinement steps within each sampling step from `steering_from` on; requires the Euler solver."""
    steering_from: Fraction = 0.5
    """Timestep at which steering starts."""
    symmetry: bool = False
    """Whether to detect symmetries of the object and sample again with the mirrored observation."""
    correction: bool = False
    """Whether to correct the decoded field to fit the observation; the decoder then runs at half of `resolution`."""
    surface_fitting: bool = True
    """Whether `correction` ends by fitting the vertices to the observed points and subdividing for detail."""
    cloud_fill_fraction: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.85
    """Fraction of the frame that a point cloud without views fills while the complete shape's extent is estimated."""
    denoising: bool = False
    """Whether to remove sensor noise and outlier pixels from depth maps."""
    seeds: Annotated[int, pydantic.Field(ge=1, le=64)] = 1
    """Number of shapes to sample; the one that best fits the observation is returned."""
    temperature: Fraction = 1.0
    """Standard deviation of the initial noise; lower values give smoother shapes that differ less between seeds."""
    ensemble_size: Annotated[int, pydantic.Field(ge=1, le=4)] = 1
    """Number of rotated or mirrored samples whose fields `correction` averages; refinement and steering disable it."""
    smoothing: Annotated[float, pydantic.Field(ge=0, le=0.5)] = 0.0
    """Sigma, in model frame units, of the Gaussian with which `correction` filters the unobserved field."""

    def __post_init__(self) -> None:
        if self.guidance_interval[0] > self.guidance_interval[1]:
            raise ValueError(f"guidance_interval must have start <= end, got {self.guidance_interval}")
        if self.steering_steps and self.solver != "euler":
            raise ValueError(f"steering_steps={self.steering_steps} requires solver='euler', got {self.solver!r}")


# Named overrides of `SamplingConfig`, selected with `benchmarks/presets.py`.
PRESETS: dict[str, dict[str, Any]] = {"fast": {"steps": 17, "solver": "euler", "guidance_interval": (0.0, 1.0)}}


@dataclass(frozen=True)
class ModelConfig:
    """A complete model: its networks, training objective and default sampling settings."""

    vae: VaeConfig
    """The shape autoencoder."""
    dit: DitConfig
    """The diffusion transformer."""
    conditioner: ConditionerConfig
    """The condition encoder."""
    flow: FlowConfig = FlowConfig()
    """The flow-matching objective."""
    sampling: SamplingConfig = SamplingConfig()
    """The default settings of sampling and mesh extraction."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The dtype of the computation; parameters stay float32."""

    def __post_init__(self) -> None:
        dit = self.dit
        conditioner = self.conditioner
        point_encoder = conditioner.points
        if (dit.tokens, dit.channels) != (self.vae.tokens, self.vae.channels):
            raise ValueError(
                "dit and vae must have the same tokens and channels, "
                f"got {dit.tokens} × {dit.channels} and {self.vae.tokens} × {self.vae.channels}"
            )
        if dit.self_reach and not (point_encoder and point_encoder.reach and point_encoder.tokens == dit.tokens):
            raise ValueError(
                f"an anchored dit (dit.self_reach) requires conditioner.points with a reach and tokens={dit.tokens}"
            )
        encoder_widths = {conditioner.images.width}
        if point_encoder:
            encoder_widths.add(point_encoder.channels or point_encoder.width)
        if conditioner.fusion_width is None and encoder_widths != {dit.context_width}:
            raise ValueError(
                "without conditioner.fusion_width, each encoder's output width must equal "
                f"dit.context_width={dit.context_width}, got {sorted(encoder_widths)}"
            )
        if conditioner.warm_start and conditioner.images.width != dit.context_width:
            raise ValueError(
                "conditioner.warm_start requires conditioner.images.width to equal "
                f"dit.context_width={dit.context_width}, got {conditioner.images.width}"
            )

"""The configuration of a training run. The field names are stored in `run.json`, and must not be renamed."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import pydantic

from axolotl_jax.data_pipeline.records import PrepareConfig
from axolotl_jax.data_pipeline.regimes import RegimeConfig
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.schema import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

# The value of `TrainConfig.autoencoder` that selects a randomly initialized VAE.
RANDOM_AUTOENCODER = "random"


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, optionally combined with Muon. The defaults are those of Hunyuan3D's fine-tuning recipe."""

    learning_rate: PositiveFloat
    """Peak learning rate of AdamW."""
    muon_rate: PositiveFloat | None = None
    """Peak learning rate of Muon, which then replaces AdamW for the kernels of transformer blocks; None disables it."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    """Decay rates of AdamW's first and second moment estimates."""
    epsilon: PositiveFloat = 1e-6
    """Constant added to the denominator of the AdamW update."""
    weight_decay: Fraction = 0.01
    """Decoupled weight decay, for both AdamW and Muon."""
    clip_norm: PositiveFloat = 1.0
    """Maximum global L2 norm of the gradients; larger gradients are rescaled to it."""
    warmup_steps: NonNegativeInt = 50
    """Number of steps over which the learning rate rises linearly to its peak."""
    decay_share: Fraction = 0.0
    """Fraction of the steps, at the end of the run, over which the `wsd` schedule decays linearly to zero."""
    schedule: Literal["wsd", "constant", "linear", "cosine"] = "wsd"
    """The rate after the warmup: warmup-stable-decay, constant, or a linear or cosine decay to zero at the end."""
    rate_multipliers: dict[str, PositiveFloat] = field(default_factory=dict)
    """Learning rate factors by parameter pattern, such as `{"conditioner": 0.1}`; all that match are multiplied."""


@dataclass(frozen=True)
class TrainConfig:
    """A training recipe: the model, data, loss, optimizer, parallelism and logging of one run."""

    model: ModelConfig
    """Architecture of the VAE, conditioner and DiT, with the flow matching and sampling settings."""
    prepare: PrepareConfig
    """Settings with which `axolotl prepare` builds the dataset."""
    optimiser: OptimizerConfig
    """Optimizer and learning rate schedule."""
    steps: PositiveInt
    """Total number of optimizer steps."""
    batch_size: PositiveInt
    """Global batch size, over all devices."""
    stage: Literal["flow", "autoencoder"] = "flow"
    """What is trained: the conditioner and DiT (`flow`), or the shape VAE (`autoencoder`)."""
    dataset: str = ""
    """Directory of the dataset, as written by `axolotl prepare`."""
    autoencoder: str = ""
    """Model whose VAE encodes the training shapes, or `random`; if empty, `axolotl prepare` caches no latents."""
    initial_model: str = ""
    """Model whose weights initialize the run; empty means random initialization."""
    initial_encoders: tuple[str, ...] = ()
    """Models whose image or point encoders replace those of `initial_model`."""
    licence: str = ""
    """License of the exported model, in addition to the licenses that it inherits."""
    seed: NonNegativeInt = 0
    """Seed of the initialization, the data order and all noise."""

    regimes: RegimeConfig = RegimeConfig()
    """Distribution of the partial observations on which the flow model is conditioned."""
    condition_dropout: Fraction = 0.1
    """Probability that a sample's condition tokens are zeroed, which trains for classifier-free guidance."""
    field_queries: PositiveInt = 1024
    """Number of points per sample at which the decoded field is compared with the ground-truth SDF."""
    field_weight: NonNegativeFloat = 0.0
    """Weight of the SDF loss on the decoded clean-latent estimate, in the flow stage; the paper has no such term."""
    kl_weight: Fraction = 1e-3
    """Weight of the KL divergence in the VAE loss."""

    micro_batch: PositiveInt | None = None
    """Micro-batch size for gradient accumulation; None computes the gradient of the full batch at once."""
    ema_decay: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    """Decay of the exponential moving average (EMA) of the trainable parameters; 0 disables it."""
    adapter_rank: NonNegativeInt = 0
    """LoRA rank; above 0, the DiT is frozen and its low-rank adapters are trained."""

    replicas: NonNegativeInt = 0
    """Size of the `replica` mesh axis; 0 means the number of TPU slices, or 1 on other hardware."""
    fsdp: NonNegativeInt = 1
    """Number of devices over which FSDP shards the train state; 0 means all that the other axes leave."""
    tensor: PositiveInt = 1
    """Tensor parallelism: the number of devices that split the heads and hidden channels of each block."""
    loader_workers: NonNegativeInt = 0
    """Number of data loader subprocesses per training process; 0 loads in the training process."""

    checkpoint_every: PositiveInt = 1000
    """Interval between checkpoints, in steps."""
    checkpoints_kept: Annotated[int, pydantic.Field(ge=2)] = 2
    """Number of most recent checkpoints that are retained, in addition to the best one by validation."""
    log_every: PositiveInt = 50
    """Interval between records in `metrics.jsonl`, in steps."""
    validate_every: NonNegativeInt = 5000
    """Interval between validations, in steps; 0 disables validation."""
    validation_objects: PositiveInt = 8
    """Maximum number of objects that each validation scores."""

    cache_latents: bool = True
    """Whether the flow stage reads cached latents; if False, each step encodes new placements with `autoencoder`."""
    time_budget_seconds: PositiveFloat | None = None
    """Maximum training time; the learning rate decay follows whichever of `steps` and this is further along."""
    random_encoders: bool = False
    """Whether frozen encoders may keep random weights when the run names no initial model, as in a smoke test."""
    frozen_params: tuple[str, ...] = ()
    """Shell-style patterns of parameters that are not trained, such as `dit/stages_0` or `*/bias`."""
    loss_terms: dict[str, float] = field(default_factory=dict)
    """Weights of registered loss terms by name, which are added to the loss of the flow stage."""
    keep_every: NonNegativeInt = 0
    """Interval between checkpoints that are never deleted, in steps; 0 for none."""
    wandb_project: str = ""
    """Weights & Biases project to log to, in addition to TensorBoard; requires the `wandb` extra."""
    profile_steps: tuple[PositiveInt, PositiveInt] | None = None
    """First and last step of a JAX profiler trace, which is written to the TensorBoard directory."""
    rematerialization: Literal["auto", "none", "keep_products", "all"] = "auto"
    """What the backward pass recomputes in each block; `auto` selects the first of the others that fits in memory."""

    @property
    def flow_query_count(self) -> int:
        """The number of SDF queries per sample in the flow stage, or 0 if that stage has no SDF loss."""
        return self.field_queries if self.stage == "flow" and self.field_weight else 0

    @property
    def uses_frozen_vae(self) -> bool:
        """Whether the flow stage runs the VAE: to encode its targets, or to decode its estimate for the SDF loss."""
        return self.stage == "flow" and (bool(self.field_weight) or not self.cache_latents)

    def __post_init__(self) -> None:
        if self.model.dtype == "float16":
            raise ValueError("model.dtype must be bfloat16 or float32, got float16, whose gradients would underflow")
        if self.adapter_rank and not (self.stage == "flow" and self.initial_model):
            raise ValueError(
                f"adapter_rank={self.adapter_rank} requires stage='flow' and an initial_model, "
                f"got stage={self.stage!r} and initial_model={self.initial_model!r}"
            )
        if self.loss_terms and self.stage != "flow":
            raise ValueError(f"loss_terms requires stage='flow', got stage={self.stage!r}")
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError(f"profile_steps must have first <= last, got {self.profile_steps}")
        head_count = self.model.dit.heads if self.stage == "flow" else self.model.vae.heads
        if head_count % self.tensor:
            raise ValueError(f"tensor={self.tensor} does not divide the model's {head_count} heads")
        if self.micro_batch and self.batch_size % self.micro_batch:
            raise ValueError(f"batch_size {self.batch_size} is not a multiple of micro_batch {self.micro_batch}")

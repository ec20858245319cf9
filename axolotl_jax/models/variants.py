"""The named model variants."""

from dataclasses import replace

from axolotl_jax.models.config import (
    ConditionerConfig,
    DinoConfig,
    DitConfig,
    FlowConfig,
    ModelConfig,
    OmniConfig,
    RecenteringConfig,
    SamplingConfig,
    VaeConfig,
    VecSetConfig,
)

# Hunyuan3D-2.1's ShapeVAE and DiT, DINOv2-large, and VecSetX's `learnable_vec1024x32`.
PAPER = ModelConfig(
    vae=VaeConfig(
        tokens=4096,
        channels=64,
        width=1024,
        heads=16,
        encoder_depth=8,
        decoder_depth=16,
        input_points=81920,
        latent_scale=1.0039506158752403,
    ),
    dit=DitConfig(tokens=4096, channels=64, context_width=1024, width=2048, heads=16, depth=21, expert_blocks=6),
    conditioner=ConditionerConfig(
        images=DinoConfig(width=1024, heads=16, depth=24, image_size=518),
        points=VecSetConfig(tokens=1024, width=1024, heads=16, depth=24, input_points=8192, channels=32),
        fusion_width=4096,
        full_precision=False,  # In float32, DINOv2 would dominate the time of a train step.
    ),
    dtype="bfloat16",
)

# Hunyuan3D-2.1: one image, whose DINOv2 tokens are passed to the DiT unchanged.
HUNYUAN = replace(
    PAPER,
    conditioner=ConditionerConfig(
        images=PAPER.conditioner.images,
        points=None,
        fusion_width=None,
        views=1,
        camera_code="none",
        masking=False,
        recentring=RecenteringConfig(),
    ),
)

# Hunyuan3D-Omni: one image and a point cloud.
OMNI = replace(
    HUNYUAN,
    vae=replace(PAPER.vae, latent_scale=1.0079887561230991),
    conditioner=replace(HUNYUAN.conditioner, omni_points=OmniConfig(width=1024)),
    sampling=SamplingConfig(guidance=4.5, resolution=512),
)

# The VAE, the DiT and the point encoder are anchored. Small enough to train from scratch on a CPU.
NANO = ModelConfig(
    vae=VaeConfig(
        tokens=216,
        channels=24,
        width=128,
        heads=4,
        encoder_depth=1,
        decoder_depth=2,
        input_points=1536,
        octaves=3,
        encoder_reach=(0.1, 0.13, 0.17, 0.27),
        trunk_reach=(0.2, 0.25, 0.35, 0.6),
        decoder_reach=(0.13, 0.15, 0.18, 0.25),
    ),
    dit=DitConfig(
        tokens=216,
        channels=24,
        context_width=128,
        width=160,
        heads=4,
        depth=6,
        self_reach=(0.2, 0.3, 0.5, 1.3),
        cross_reach=(0.15, 0.2, 0.3, 0.6),
    ),
    conditioner=ConditionerConfig(
        images=DinoConfig(width=64, heads=2, depth=1, image_size=64, patch_size=8),
        points=VecSetConfig(
            tokens=216,
            width=128,
            heads=4,
            depth=0,
            input_points=768,
            channels=None,
            octaves=2,
            reach=(0.1, 0.13, 0.17, 0.27),
        ),
        fusion_width=192,
        frozen_encoders=False,
        carving=4,
    ),
    flow=FlowConfig(prediction="clean", logit_normal=(-1.5, 1.2), pure_noise_share=0.25, late_floor=0.5),
    sampling=SamplingConfig(
        steps=3,
        guidance=1.0,
        resolution=96,
        bound=1.06,
        symmetry=True,
        correction=True,
        denoising=True,
        temperature=0.5,
        ensemble_size=4,
        smoothing=0.065,
    ),
)

# `NANO`'s structure with four times the parameters, for training from scratch on one GPU.
SMALL = ModelConfig(
    vae=VaeConfig(
        tokens=512,
        channels=24,
        width=160,
        heads=4,
        encoder_depth=2,
        decoder_depth=3,
        input_points=4096,
        octaves=3,
        encoder_reach=(0.075, 0.1, 0.13, 0.2),
        trunk_reach=(0.15, 0.19, 0.26, 0.45),
        decoder_reach=(0.1, 0.115, 0.135, 0.19),
    ),
    dit=DitConfig(
        tokens=512,
        channels=24,
        context_width=192,
        width=320,
        heads=5,
        depth=9,
        self_reach=(0.15, 0.25, 0.4, 0.7, 1.5),
        cross_reach=(0.11, 0.15, 0.22, 0.35, 0.6),
    ),
    conditioner=ConditionerConfig(
        images=DinoConfig(width=96, heads=2, depth=1, image_size=112, patch_size=16),
        points=VecSetConfig(
            tokens=512,
            width=192,
            heads=4,
            depth=0,
            input_points=1536,
            channels=None,
            octaves=2,
            reach=(0.075, 0.1, 0.13, 0.2),
        ),
        fusion_width=384,
        frozen_encoders=False,
        carving=4,
        full_precision=False,
    ),
    flow=replace(NANO.flow, pure_noise_share=0.5),
    sampling=replace(NANO.sampling, cloud_fill_fraction=0.55),
)

# The paper's architecture at the smallest size that includes every component.
TINY = ModelConfig(
    vae=VaeConfig(
        tokens=16,
        channels=4,
        width=32,
        heads=2,
        encoder_depth=1,
        decoder_depth=1,
        input_points=256,
        octaves=2,
    ),
    dit=DitConfig(tokens=16, channels=4, context_width=32, width=32, heads=2, depth=3, expert_blocks=1, experts=4),
    conditioner=ConditionerConfig(
        images=DinoConfig(width=16, heads=2, depth=1, image_size=56),
        points=VecSetConfig(tokens=8, width=16, heads=2, depth=1, input_points=128, channels=8),
        fusion_width=32,
    ),
    sampling=SamplingConfig(steps=5, resolution=32),
)

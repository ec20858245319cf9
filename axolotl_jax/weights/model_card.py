"""The model card: a README.md with the metadata header of the Hugging Face Hub, generated from the provenance."""

import hashlib
import re
from typing import Any

import yaml

from axolotl_jax.models.config import ModelConfig

MODEL_CARD_FILE_NAME = "README.md"
# The Hub's identifiers are these SPDX identifiers in lowercase. It lists any other license as "other".
HUB_LICENSE_IDS = ("apache-2.0", "mit", "bsd-3-clause", "cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nc-4.0")
CHECKSUM_PREFIX = "<!-- SHA-256 of the generated text above: "
MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*_\[\]<>&|~$]")


def format_model_card(
    config: ModelConfig, param_counts: dict[str, int], license_name: str, provenance: dict[str, Any]
) -> str:
    """Returns the Markdown of the card of a model that has `param_counts` parameters in each of its networks."""
    license_id = license_name.lower() if license_name.lower() in HUB_LICENSE_IDS else "other"
    header = {"library_name": "axolotl-jax", "license": license_id, "tags": ["3d", "shape-completion", "jax"]}
    lines = ["---", yaml.safe_dump(header).strip(), "---", "", "# Axolotl3D model", ""]
    lines += [f"Weights for axolotl-jax. License: {_escape_markdown(license_name)}; see LICENCE.txt.", ""]
    if "dit" in param_counts:
        lines += ["```bash", "axolotl complete INPUT -o shape.glb --model OWNER/NAME", "```", ""]
        for name in config.conditioner.custom_encoders:
            lines += [f"It requires the condition encoder `{name}`: pass the file that defines it as `--plugin`.", ""]
    lines += ["| Network | Parameters |", "|---|---|"]
    lines += [f"| `{network}` | {count:,} |" for network, count in param_counts.items()]
    lines += ["", "## Provenance", "", *_describe_stage(provenance, "These weights"), ""]
    return _append_checksum("\n".join([*lines, ""]))


def is_generated_card(text: str) -> bool:
    """Returns whether `text` is an unmodified result of `format_model_card`."""
    return text == _append_checksum(text.rpartition(CHECKSUM_PREFIX)[0])


def _append_checksum(text: str) -> str:
    return f"{text}{CHECKSUM_PREFIX}{hashlib.sha256(text.encode()).hexdigest()} -->\n"


def _escape_markdown(text: str) -> str:
    """Returns `text` on one line, with its Markdown and HTML syntax escaped."""
    return MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", " ".join(text.split()))


def _describe_stage(provenance: dict[str, Any], stage_label: str) -> list[str]:
    """Returns a nested Markdown list of the stage `provenance`, and of the stages that it derives from."""
    if "converted_from" in provenance:
        description = f"converted from {provenance['converted_from']}"
        for repository, revision in provenance.get("revisions", {}).items():
            description += f", {repository}@{revision}"
    elif provenance.get("steps"):
        description = f"{provenance['stage']} stage, {provenance['steps']:,} steps"
        if "objects" in provenance:
            description += f" of batch size {provenance['batch_size']:,} on {provenance['objects']:,} objects"
        for step in provenance.get("branched_at_steps", ()):
            description += f", branched at step {step:,}"
        if provenance.get("averaged_with_initial_model"):
            description += ", then averaged with the initial model"
    else:
        description = "random initialization" if "steps" in provenance else "not recorded"
    source_lines = []
    for initial_model in (provenance.get("started_from") or {}).get("models", ()):
        source_lines += _describe_stage(initial_model, "Initial model")
    if "autoencoder" in provenance:
        source_lines += _describe_stage(provenance["autoencoder"], "Autoencoder")
    return [f"- {stage_label}: {_escape_markdown(description)}.", *(f"  {line}" for line in source_lines)]

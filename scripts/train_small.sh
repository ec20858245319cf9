#!/usr/bin/env bash
# Trains `small` from a directory of meshes, and writes OUTPUT_DIRECTORY/small. Run it again to resume.
# The two stages have time budgets of 150 and 900 seconds. Further arguments, such as --config.batch_size=8, go to both.
set -euo pipefail
meshes=${1:?usage: train_small.sh MESH_DIRECTORY OUTPUT_DIRECTORY [--config.FIELD=VALUE ...]}
output=${2:?usage: train_small.sh MESH_DIRECTORY OUTPUT_DIRECTORY [--config.FIELD=VALUE ...]}
shift 2

axolotl prepare "$meshes" -o "$output/dataset" --config small
axolotl train --config small_autoencoder --config.dataset="$output/dataset" --workdir "$output/autoencoder-run" "$@"
axolotl export "$output/autoencoder-run" -o "$output/autoencoder"
axolotl train --config small --config.dataset="$output/dataset" --config.autoencoder="$output/autoencoder" \
  --workdir "$output/flow-run" "$@"
axolotl export "$output/flow-run" -o "$output/small" --dtype float16

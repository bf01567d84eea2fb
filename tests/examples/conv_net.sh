#!/usr/bin/env bash
# conv_net.sh PROGRAM DATA: a quantizer of the input that learns gets a gradient, so its scale moves.
set -euo pipefail
program=$1
data=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

echo '{"rules": [{"match": "input", "method": "lsq"}]}' >rules.json
for epochs in 1 2; do
  "$program" --data "$data" --rules rules.json --images 256 --test-images 1 --float-epochs 1 \
    --qat-epochs $epochs --export .
  grep -ao '"input\\":{[^}]*}' tflite-micro_8.safetensors | tee input_$epochs
done
if cmp -s input_1 input_2; then exit 1; fi

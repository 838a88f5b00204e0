#!/usr/bin/env bash
# Makes the GGUF files that figures.toml reads, unless models/ has them. It needs llama.cpp's programs on the PATH.
set -euo pipefail
mkdir -p models && cd models

convert() { [ -e "$1-$2.gguf" ] || convert_hf_to_gguf.py "$(hf download --quiet "HuggingFaceTB/$1")" --outtype "${2,,}" --outfile "$1-$2.gguf"; }
quantize() { [ -e "$1-$2.gguf" ] || llama-quantize "${@:3}" "$1-F16.gguf" "$1-$2.gguf" "$2"; }

convert SmolLM2-135M-Instruct Q8_0
for model in SmolLM2-1.7B-Instruct SmolLM3-3B; do
  convert $model F16
  quantize $model Q4_K_M
done
if [ ! -e im.gguf ]; then
  python -c "from draftwood.bench import *; print(load_prompts(Path('long'))[0].messages[0]['content'])" > long.txt
  llama-imatrix -m SmolLM3-3B-Q4_K_M.gguf -f long.txt -o im.gguf --chunks 2 --no-ppl
fi
for type in Q3_K_M Q2_K IQ2_M; do
  quantize SmolLM3-3B $type --imatrix im.gguf
done

# @package _global_
# The flagship for SmolLM2-1.7B-Instruct. questions= names the Spec-Bench file.
defaults:
  - override /drafter: redrafter_attn

model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
loss:
  depth: 8
train:
  checks: 1
  save_dtype: bfloat16
evals:
  greedy: bench.limit=80 bench.transformers_prompts=0
  batch_16: bench.limit=80 bench.transformers_prompts=0 bench.batch_size=16

# @package _global_
# A wider flagship for SmolLM2-135M-Instruct, trained deeper. questions= names the Spec-Bench file.
defaults:
  - override /drafter: redrafter_attn

drafter:
  width: 768
data:
  conversations: ${by_device:160,90000}
loss:
  depth: 8
optimizer:
  weight_decay: 0.1
train:
  max_steps: 4400
  checks: 1
  save_dtype: bfloat16
tree:
  depth: 9
evals:
  greedy: bench.limit=80 bench.transformers_prompts=0 tree=best_first tree.depth=7
  deep: bench.limit=80 bench.transformers_prompts=0 tree=best_first tree.depth=11
  lookup: ${.greedy} lookup=true

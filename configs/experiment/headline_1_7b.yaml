# @package _global_
# The docs' flagship for SmolLM2-1.7B-Instruct. questions= names the Spec-Bench file.
defaults:
  - override /drafter: redrafter_attn

model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
drafter:
  width: 1536
data:
  conversations: ${by_device:160,80000}
optimizer:
  weight_decay: 0.3
train:
  max_steps: 4900
  checks: 1
  save_dtype: bfloat16
evals:
  greedy: bench.limit=80 bench.transformers_prompts=0 tree.nodes=32 tree.width=8 tree.depth=6
  lookup: ${.greedy} tree.depth=5 lookup=true
  stopping: bench.limit=80 bench.transformers_prompts=0 tree.nodes=64 tree.width=8 tree.min_confidence=0.5
  math: ${.stopping} bench.category=math_reasoning
  batch_16: bench.limit=80 bench.batch_size=16

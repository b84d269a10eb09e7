# @package _global_
# The shipped head, trained on from there with new data, and for deeper drafts.
# Run it from the repository's root. questions= names the Spec-Bench file.
init_head: heads/smollm2-135m-instruct
data:
  conversations: ${by_device:160,40000}
  seed: 1
loss:
  depth: 9
optimizer:
  lr: 1.5e-3
  weight_decay: 0.1
train:
  max_steps: 1500
  checks: 1
  save_dtype: bfloat16
evals:
  fastest: bench.limit=80 bench.transformers_prompts=0 tree.nodes=32 tree.width=8 tree.depth=5 lookup=true
  deep: bench.limit=80 bench.transformers_prompts=0 tree.nodes=64 tree.depth=32

# @package _global_
defaults:
  - comparison
  - override /drafter: redrafter_attn

optimizer:
  lr: 4.0e-3
evals:
  lookup: bench.limit=80 bench.transformers_prompts=0 lookup=true
  sampled: bench.limit=80 bench.transformers_prompts=0 temperature=0.8
  invariant: bench.limit=80 bench.transformers_prompts=0 invariant=true
  all_groups: bench.batch_size=80 tree.nodes=64 lookup=true

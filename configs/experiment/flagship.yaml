# @package _global_
defaults:
  - comparison
  - override /drafter: redrafter_attn

optimizer:
  lr: 4.0e-3
evals:
  fastest: bench.limit=80 bench.transformers_prompts=0 tree.depth=6
  lookup: bench.limit=80 bench.transformers_prompts=0 lookup=true
  sampled: bench.limit=80 bench.transformers_prompts=0 temperature=0.8
  all_groups: bench.batch_size=80 lookup=true

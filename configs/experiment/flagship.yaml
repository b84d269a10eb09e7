# @package _global_
defaults:
  - comparison
  - override /drafter: redrafter_attn

drafter:
  layers: null
  ngram_rows: 0
optimizer:
  lr: 4.0e-3
evals:
  lookup: bench.limit=80 bench.transformers_prompts=0 tree=best_first lookup=true
  sampled: bench.limit=80 bench.transformers_prompts=0 tree=best_first temperature=0.8
  invariant: bench.limit=80 bench.transformers_prompts=0 tree=best_first invariant=true
  all_groups: bench.batch_size=80 tree.nodes=64 lookup=true

# @package _global_
# The paper's ReDrafter, briefly trained on the data of `headline`.
defaults:
  - headline_data
  - override /drafter: redrafter

train:
  max_steps: 270
evals:
  greedy: bench.limit=80 bench.transformers_prompts=0 tree=best_first tree.depth=3

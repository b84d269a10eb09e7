# @package _global_
# The comparison in docs/results.md, for any drafter=. questions= names the Spec-Bench file.
data:
  conversations: ${by_device:160,90000}
train:
  max_steps: 1000000
  max_seconds: 32
  batch_tokens: ${by_device:384,6144}
  checks: 1
  save_dtype: bfloat16
tree:
  depth: 7
evals:
  tree: bench.limit=80 bench.transformers_prompts=0 tree=best_first tree.depth=${tree.depth}
  chain: bench.limit=80 bench.transformers_prompts=0 tree=chain tree.depth=5

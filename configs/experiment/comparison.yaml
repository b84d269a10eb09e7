# @package _global_
# What the compared heads share: the data, the training time, and MT-Bench, which is the
# first 80 rows of the Spec-Bench file that questions= names.
data:
  conversations: ${by_device:160,60000}
train:
  max_steps: 1000000
  max_seconds: 75
  checks: 1
  save_dtype: bfloat16
evals:
  greedy: bench.limit=80 bench.transformers_prompts=0 tree=best_first

# @package _global_
# For eval.py: lookup alone, on MT-Bench when bench.path names the Spec-Bench file.
head: none
lookup: true
tree:
  nodes: 64
bench:
  limit: 80
  transformers_prompts: 0

# @package _global_
# For eval.py: the shipped head in fp32, on MT-Bench when bench.path names the Spec-Bench file.
head: heads/smollm2-135m-instruct
device: cpu
max_new_tokens: 256
tree:
  nodes: 64
  depth: 9
bench:
  limit: 80
  batch_size: 8 # to save time: tokens per step do not depend on it

defaults:
  - common
  - model: of_head
  - data: default
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

head: null # a folder, which gets the trees; null is the latest one trained
lookup: false # a tree serves only the setting that it was tuned with
invariant: false # likewise, and so does model.quant
allow_code: false # let the head import a drafter from outside this package
allow_other_base: false # let it run on other weights of the same sizes, such as a fine-tune

tune:
  batch_sizes: [1] # each gets a tree
  nodes: [4, 8, 16, 32, 64, 128, 256] # tried in turn, until two in a row bring no gain
  tokens: ${by_device:16,128} # decoded in one timing
  repeats: 3 # timings of each tree; the median counts

# The text that acceptance is replayed on. Never give it the prompts that you evaluate on.
data:
  conversations: ${by_device:12,128}
  limit: ${by_device:12,128}
  answer_tokens: ${by_device:64,256}
  reasoning_tokens: 0
  sampled: 0
  seed: 1 # training's is 0

# @package _global_
# The flagship with more training than the compared heads get.
defaults:
  - flagship

train:
  max_steps: 6000
  max_seconds: null

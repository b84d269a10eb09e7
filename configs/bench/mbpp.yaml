# MBPP (Austin et al., 2021): the 257 hand-checked Python tasks of its test set, without their tests.
defaults:
  - default

path: google-research-datasets/mbpp
subset: sanitized
split: test

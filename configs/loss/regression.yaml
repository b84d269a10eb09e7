# KL, and a regression on the base model's final states. kl.yaml explains the other keys.
defaults:
  - kl
  - _self_

kind: null
_target_: drafthead.training.losses.KLWithRegression
weight: 2.0 # of the regression

# DSpine's published loss; see docs/drafters.md. kl.yaml explains the keys.
defaults:
  - kl
  - _self_

kind: null
_target_: drafthead.training.block_losses.DSpineLoss
depth: 15
depth_decay: 0.8669 # exp(-1/7)
anchors: ${by_device:48,1536}

# DSpark's published loss; see docs/drafters.md. kl.yaml explains the keys.
defaults:
  - kl
  - _self_

kind: null
_target_: drafthead.training.block_losses.DSparkLoss
depth: 7
depth_decay: 0.7788 # exp(-1/4)
anchors: ${by_device:96,1536}

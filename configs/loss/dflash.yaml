# DFlash's published loss: cross-entropy, with its depth weights. kl.yaml explains the keys.
defaults:
  - kl
  - _self_

kind: ce
depth: 15
depth_decay: 0.8669 # exp(-1/7)
anchors: ${by_device:48,1536}

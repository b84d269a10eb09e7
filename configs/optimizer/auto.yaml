# Muon trains the attention heads far faster, but its matrix products would take a CPU too long.
defaults:
  - muon
  - _self_

kind: ${by_device:adamw,muon}
lr: ${by_device:${.adamw_lr},4.0e-3}

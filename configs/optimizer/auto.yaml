# Muon trains the attention heads far faster, but its matrix products would take a CPU too long.
defaults:
  - muon
  - _self_

kind: ${by_device:adamw,muon}

# Muon trains the drafters with attention far faster, but its matmuls are too slow on a CPU.
defaults:
  - muon
  - _self_

kind: ${by_device:adamw,muon}

defaults:
  - adamw
  - _self_

kind: muon # on the inner matrices; the output matrix and all vectors keep AdamW
lr: 4.0e-3
adamw_lr: 2.0e-3 # for what Muon leaves

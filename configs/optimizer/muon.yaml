defaults:
  - adamw
  - _self_

kind: muon # on the inner matrices; the output matrix and all vectors keep AdamW
lr: ${by_device:3.0e-3,null} # null follows the model's size; see docs/training.md
adamw_lr: null # for the parameters that Muon does not take; null is lr

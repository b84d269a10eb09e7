defaults:
  - adamw
  - _self_

kind: muon # on the inner matrices; the output matrix and all vectors keep AdamW

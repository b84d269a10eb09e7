defaults:
  - kl
  - _self_

kind: adaptive # KL where the head is far off, total variation where it is near

defaults:
  - kl
  - _self_

kind: ce # cross-entropy on the text's tokens

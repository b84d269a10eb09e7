# DSpine: a causal DFlash, in which each slot tells the next what it will predict.
defaults:
  - override /loss@_global_.loss: dspine

_target_: drafthead.drafters.dspine.DSpine
block_size: 16 # the root, and a mask token for each of 15 depths
num_layers: 5
layers: null # base layers whose inputs it reads; null is num_layers of them, evenly from 2 to N-2
mask_token_id: null # null is the vocabulary's last token
window: null # the positions that a slot attends to; null is the whole text
transfer_dim: null # the width of a token's code; null is the hidden size, up to 1024
message_dim: 512 # the width of what a slot passes to the next
transition_top_k: 16 # the candidates of each depth that are scored again
draft_vocab_size: ${by_device:4096,null} # the commonest tokens; null is all, which vLLM needs

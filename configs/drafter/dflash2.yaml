# DFlash2: DFlash with convolutions along the block, and a selector among its candidates.
defaults:
  - override /loss@_global_.loss: dflash2

_target_: drafthead.drafters.dflash2.DFlash2
block_size: 8 # the root, and a mask token for each of 7 depths
num_layers: 5
layers: null # base layers whose inputs it reads; null is num_layers of them, evenly from 2 to N-2
mask_token_id: null # null is the vocabulary's last token
window: null # the positions that a slot attends to; null is the whole text
conv_kernel_size: 2 # taps
conv_group_size: 16 # channels that share a tap's dynamic term
selector_rank: 256 # of the score that a candidate gets from the previous token
selector_top_k: 16 # the candidates of each depth that are scored again
draft_vocab_size: ${by_device:4096,null} # the commonest tokens; null is all, which vLLM needs

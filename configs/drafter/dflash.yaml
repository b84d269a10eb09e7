# DFlash: a few Qwen3 layers draft a whole block in one pass.
defaults:
  - override /loss@_global_.loss: dflash

_target_: drafthead.drafters.dflash.DFlash
block_size: 16 # the root, and a mask token for each of 15 depths
num_layers: 5
layers: null # base layers whose inputs it reads; null is num_layers of them, evenly from 2 to N-2
mask_token_id: null # null is the vocabulary's last token
window: null # the positions that a slot attends to; null is the whole text
draft_vocab_size: ${by_device:4096,null} # the commonest tokens of the data; null is all

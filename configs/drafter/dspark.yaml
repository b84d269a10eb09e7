# DSpark: DFlash with a low-rank bias from the previous token, and a confidence head.
defaults:
  - override /loss@_global_.loss: dspark

_target_: drafthead.drafters.dspark.DSpark
block_size: 7 # the root's slot drafts too, so there are 7 depths
num_layers: 5
layers: null # base layers whose inputs it reads; null is num_layers of them, evenly from 2 to N-2
mask_token_id: null # null is the vocabulary's last token
window: null # the positions that a slot attends to; null is the whole text
markov_rank: 256 # of the bias from the previous token
draft_vocab_size: ${by_device:4096,null} # the commonest tokens of the data; null is all

# Medusa-1 (Cai et al., 2024): an independent head for each depth.
_target_: drafthead.drafters.medusa.Medusa
heads: 5 # one for each depth
draft_vocab_size: ${by_device:4096,32768} # the commonest tokens of the data; null is all

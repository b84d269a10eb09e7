# EAGLE-3 (Li et al., 2025): one Llama decoder layer over three base layers' features.
_target_: drafthead.drafters.eagle3.Eagle3
layers: null # base layers whose inputs it reads; null is 2, N/2 and N-3
draft_vocab_size: ${by_device:4096,32768} # the commonest tokens of the data; null is all

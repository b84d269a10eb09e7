# ReDrafter (Cheng et al., 2024): an RNN over the drafted tokens, then ResBlocks.
_target_: drafthead.drafters.redrafter.ReDrafter
exit_dim: null # its width; null is twice the base model's, which needs no input projection
num_layers: 2 # ResBlocks
rnn: true # false sums the token embeddings
draft_vocab_size: ${by_device:4096,32768} # the commonest tokens of the data; null is all

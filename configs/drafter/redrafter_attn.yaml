# The flagship: ReDrafter with a gated recurrence and one attention over the verified text.
_target_: drafthead.drafters.redrafter_attn.ReDrafterAttn
width: null # a multiple of 64; null is the base model's hidden size, up to 2048
mlp_ratio: 2 # the SwiGLU blocks' inner width, as a multiple of that
layers: 9 # base layers whose inputs it reads: so many, evenly spaced; a list; or null for 2, N/2, N-3
ngram_rows: ${by_device:0,262144} # of the table for tokens and hashed bigrams; 0 is no table
ngram_width: 128 # of a row of that table
bigram_dropout: 0 # the chance that training leaves out a bigram's row
train_output: false # false uses the base model's output rows, which then need no storing
draft_vocab_size: ${by_device:4096,32768} # the commonest tokens of the data; null is all

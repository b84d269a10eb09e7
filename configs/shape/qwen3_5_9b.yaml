model_type: qwen3_5_text # every fourth layer is attention, and the rest Gated DeltaNet
vocab_size: 248320
hidden_size: 4096
intermediate_size: 12288
num_hidden_layers: 32
num_attention_heads: 16
num_key_value_heads: 4
head_dim: 256
linear_num_key_heads: 16
linear_num_value_heads: 32
max_position_embeddings: 262144
tie_word_embeddings: false

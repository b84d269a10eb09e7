"""The tokenizer, the chat template and streaming text."""

"""A model as it is stored: its config, tokenizer, chat template and tensors."""

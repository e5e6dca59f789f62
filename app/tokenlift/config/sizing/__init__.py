"""Shares a machine's cores, memory and GPUs between Decoders."""

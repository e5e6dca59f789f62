"""Runs a model of no native family on transformers' own modules, over paged attention."""

# The first token of a long prompt.
concurrency: 1
requests: 2
prompt_tokens: 2000
output_tokens: 32

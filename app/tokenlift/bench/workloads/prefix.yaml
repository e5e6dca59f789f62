# Eight users behind one long system prompt, which the server has seen.
concurrency: 8
requests: 16
prefix_tokens: 1000
prompt_tokens: 32
output_tokens: 32
cache: warm

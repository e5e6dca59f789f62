# Eight users, sampled.
concurrency: 8
requests: 16
prompt_tokens: 128
output_tokens: 128
temperature: 0.8

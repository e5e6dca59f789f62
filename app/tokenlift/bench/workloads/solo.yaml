# One user, greedy.
concurrency: 1
requests: 4
prompt_tokens: 50
output_tokens: 150

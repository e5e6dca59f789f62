# Forty users at once, sampled.
concurrency: 40
requests: 40
prompt_tokens: 50
output_tokens: 150
temperature: 0.8

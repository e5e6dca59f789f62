# Chat traffic: a few system prompts, and mostly short turns with a long tail.
rate: 1
requests: 60
prefix_tokens: 128
prefixes: 3
prompt_tokens: {median: 60, p95: 400, max: 1500}
output_tokens: {median: 100, p95: 300, max: 500}
temperature: 0.8

# One user's chat messages, answered to their natural end:
#   tokenlift bench benchmarks/speculation.yaml --trace PROMPTS --url BASELINE --url URL
# PROMPTS has a line {"kind": ..., "prompt": ...} for each message.
api: chat
output_tokens: 128
ignore_eos: false
body: {seed: 0}

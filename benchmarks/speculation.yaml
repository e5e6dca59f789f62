# The workload of `speculation.py gain`: one user's chat messages, answered to their natural end.
trace: speculation_prompts.jsonl
api: chat
output_tokens: 128
ignore_eos: false
body: {seed: 0}

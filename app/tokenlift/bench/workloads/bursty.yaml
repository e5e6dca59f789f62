# Bursts of mixed lengths, on which batching policies differ most.
rate: 2
burst: 4
requests: 80
prompt_tokens: {median: 40, p95: 150, max: 300}
output_tokens: {median: 40, p95: 200, max: 300}
temperature: 0.8
slo: {ttft_ms: 1500, tpot_ms: 60}

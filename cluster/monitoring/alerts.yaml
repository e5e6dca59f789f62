groups:
- name: tokenlift
  rules:
  - alert: TokenliftUnreachable
    expr: up{job="tokenlift"} == 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.instance }} can't be scraped."
      action: If /health answers, check the scraper's key. If not, run `serve status` on the head node.

  - alert: TokenliftSchedulerDown
    expr: tokenlift_scheduler_up == 0
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: "The Scheduler of {{ $labels.model }} doesn't answer, so no new request starts."
      action: Serve should have replaced it by now. Read its log, and check the head node's memory.

  - alert: TokenliftNoDecoder
    expr: tokenlift_decoders == 0 and min_over_time(tokenlift_requests_waiting[2m]) > 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "Requests for {{ $labels.model }} wait, and no Decoder is up."
      action: Read the Decoder's log for why it can't start, and `ray status` for a missing device.

  - alert: TokenliftRequestsFail
    expr: >
      sum by (instance, model) (rate(tokenlift_requests_total{outcome="failed"}[5m]))
      / sum by (instance, model) (rate(tokenlift_requests_total[5m])) > 0.01
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
      action: The request log has each one's error code, and the Decoders' logs have the cause.

  - alert: TokenliftSloMissed
    expr: >
      sum by (instance, model, tenant) (rate(tokenlift_requests_total{slo="missed"}[10m]))
      / sum by (instance, model, tenant) (rate(tokenlift_requests_total{slo!="none"}[10m])) > 0.05
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value | humanizePercentage }} of {{ $labels.tenant }}'s requests miss the SLO."
      action: Run `tokenlift diagnose URL`, which names the cause and the setting to try.

  - alert: TokenliftRefusing
    expr: >
      sum by (instance, model, tenant) (rate(tokenlift_requests_total{outcome="refused"}[5m]))
      / sum by (instance, model, tenant) (rate(tokenlift_requests_total[5m])) > 0.01
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value | humanizePercentage }} of {{ $labels.tenant }}'s requests get a 429."
      action: Raise autoscaling.max_replicas or, if the device has room, that tenant's own caps.

  - alert: TokenliftCachePressure
    expr: >
      sum by (instance, model) (rate(tokenlift_preemptions_total{cause="cache"}[10m]))
      / sum by (instance, model) (rate(tokenlift_requests_total{outcome="completed"}[10m])) > 0.02
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "Streams of {{ $labels.model }} stop and are computed again, for want of cache."
      action: Raise engine.kv_cache_tokens. If there is no memory, lower engine.max_batch_size.

  - alert: TokenliftBreakerStaysTripped
    expr: tokenlift_breakers_tripped > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "Replies of {{ $labels.model }} have been degraded for 15 minutes."
      action: Raise autoscaling.max_replicas, or give the tenants that need sampling breaker_exempt.

  - alert: TokenliftDecodersDie
    expr: sum by (instance, model) (increase(tokenlift_failovers_total[15m])) > 0
    labels: {severity: warning}
    annotations:
      summary: "Streams of {{ $labels.model }} lost their Decoder, and moved to another."
      action: Read the dead Decoder's log. If it just ends, look for a lost node or a lack of memory.

  - alert: TokenliftSlowKernels
    expr: tokenlift_kernel_fallbacks > 0
    labels: {severity: warning}
    annotations:
      summary: "A GPU kernel of {{ $labels.model }} failed its check, and a slower one stands in."
      action: Run `tokenlift selftest` on that node, and check the versions of the driver and Triton.

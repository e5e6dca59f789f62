# Scrapes one Tokenlift server. See docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
- job_name: tokenlift
  # Any Ingress answers for the whole server. So name each server once, by the address that its
  # clients use: a target for each Ingress, or for each node, would count everything many times.
  static_configs:
  - targets: ["127.0.0.1:8000"]
  # With tenants set, a key of one that has `operator: true`:
  # authorization: {credentials_file: /etc/prometheus/tokenlift-key}

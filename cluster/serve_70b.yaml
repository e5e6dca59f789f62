# Llama 3.3 70B on nodes of four 80 GB GPUs. Each Decoder takes a node: 35 GB of weights a GPU.
http_options: {host: 0.0.0.0, port: 8000}
controller_options:
  runtime_env:
    env_vars: &serve_mode   # the file that `tokenlift init` writes explains these
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "1"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "20"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "600"
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: "120"
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n    no option splice-request"
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: tokenlift.prepare_worker
applications:
- name: tokenlift
  import_path: tokenlift:build
  route_prefix: /
  runtime_env: {env_vars: *serve_mode}
  logging_config: {enable_access_log: false}
  args:
    model: {id: unsloth/Llama-3.3-70B-Instruct, max_context: 32768, tensor_parallel: 4}
    speculation: {method: draft, draft_model: unsloth/Llama-3.2-1B-Instruct}
    # The head sees no GPU while the workers are scaled to zero, so it is told the device.
    engine: {device: cuda, threads: 4}
    ingress: {replicas: 2}
    autoscaling: {min_replicas: 1, max_replicas: 2, start_timeout_s: 3600}
    request_log: {folder: /state/tokenlift/requests}   # mount a lasting disk at /state on the head
    tenants:
    - {name: default, api_key_file: /keys/default}

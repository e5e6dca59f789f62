# Start the server with `tokenlift serve --config serve_config.yaml`, on a Ray of its own. For
# `serve run` or `serve deploy`, run `tokenlift check` first. The values under `args` are the defaults.

http_options:
  host: 127.0.0.1   # an address that a network can reach needs `tenants`
  port: 8000

# Read only when Ray Serve starts; a running controller keeps its own.
controller_options:
  runtime_env:
    env_vars: &serve_mode
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"   # Linux only
      RAY_SERVE_ENABLE_HA_PROXY: "1"        # Linux only
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "1"   # a quick exit on Ctrl-C
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"   # a frozen replica is replaced, not drained
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"   # Ray's polling takes cores from the engine
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "20"   # or a busy machine's proxy is killed as it starts
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "600"   # streams outlive a change of Ingresses this long
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: "120"   # closes a connection that neither sends nor reads
      # While HAProxy splices a request's body, it misses that the client has left. Ray has no
      # switch for that, so the option follows the default value of another.
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n    no option splice-request"
      # Closes HAProxy's admin socket to the machine's other users, before it is opened.
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: tokenlift.prepare_worker

applications:
- name: tokenlift
  import_path: tokenlift:build
  route_prefix: /
  runtime_env:
    env_vars: *serve_mode
  logging_config:
    enable_access_log: false
  args:
    model:
      id: HuggingFaceTB/SmolLM2-360M-Instruct   # a hub id or a folder
      revision: null          # a branch, tag or commit on the hub
      served_name: null       # the name that clients see; the id by default
      aliases: []             # other names that requests may use
      chat_template: null     # a Jinja template or its file, in place of the model's own
      reply_format: auto      # how it writes tool calls: found from the template, or named
      max_context: auto       # the model's own, or what the cache holds if that is less
      dtype: auto             # as stored; or float32, bfloat16, float16
      quantization: none      # or int8: half the memory and faster, made at load time
      tensor_parallel: 1      # shards of each Decoder, on one machine; each has a GPU, or `threads`
      trust_remote_code: false   # true: a model that transformers doesn't know may run its own code
    engine:
      device: auto            # cuda where there is a GPU; or cpu, cuda
      threads: auto           # for each Decoder; auto shares the cores between them
      kv_cache_tokens: auto   # for each Decoder; auto: a quarter of the memory, or what a GPU has left
      prefix_cache: true
      max_batch_size: null    # requests in one Decoder: 64, or 256 on a GPU; or a number; or slo
      max_step_tokens: auto   # tokens in one step: 512, or 2048 on a GPU
      gpu_kernels: triton     # or xformers, for its attention while decoding; or torch, the slowest
      strict_kernels: false   # true: a GPU kernel that fails its check stops the start
    ingress:
      replicas: 1
      cors_origins: []        # web pages that may call the server, or ["*"]
      allowed_hosts: []       # names besides localhost that a keyless server on loopback answers to
      gateway_checks_keys: false   # true: a server with no tenants may listen on a public address
      keep_alive_s: 15        # a quiet stream gets a comment this often; 0 for never
      client_timeout_s: 30    # to send a body, and to take each piece of a stream
    scheduling:
      batching: continuous    # or dynamic, static
      max_queue_delay_ms: 0   # those two wait this long for a batch of a preferred size
      preferred_batch_sizes: []
      max_queue_wait_s: 60    # a request that would wait longer is refused
      max_queued: 1024        # and so is one that finds this many waiting
      ageing_s: 10            # a priority that has had no place for this long passes the next
    speculation:              # checks several guessed tokens a step; the text stays the same
      method: ngram           # looks guesses up in the request's own text; or draft, none
      draft_model: null       # for draft: a small model with the same tokenizer
      max_tokens: 8           # the most guesses for one request in a step
    limits:
      max_output_tokens: 4096   # a larger max_tokens is lowered to this
      max_body_bytes: 8388608
      max_beam_width: 0       # up to 16; 0: no beam search
    safety:
      banned_phrases: []      # no reply has these; or a file with one on each line
      whole_words: false      # true: banning "ass" leaves "class" alone
    slo:
      ttft_ms: 400            # time to the first token: bounds a Decoder's unread prompts
      tpot_ms: 50             # time between tokens: bounds a step's prompt tokens
    breaker:                  # degrades new sampled requests while a Decoder is saturated
      enabled: true
      threshold: 0.85
      delay_s: 10             # saturation must last this long
      signal: weighted        # utilization times how full the Decoder is; or raw
      action: greedy          # or lower_temperature
      temperature: 0.3        # the one that lower_temperature lowers to
    autoscaling:
      min_replicas: 1         # Decoders; with 0, the first request waits for one
      max_replicas: auto      # auto: what the machines hold
      target_queue_depth: 4   # waiting requests for each Decoder
      upscale_delay_s: 5
      downscale_delay_s: 300
      start_timeout_s: 600    # requests wait this long while there is no Decoder
      drain_timeout_s: 600    # a replica that is to go gets this long to finish its streams
    failover:
      silence_timeout_s: 5    # a Decoder that sends nothing for this long is frozen
      step_timeout_s: 30      # and one whose step takes this long has hung
    metrics:
      require_key: true       # with tenants set; false opens /metrics to any scraper
    request_log:              # one JSON line for each request, in a file for each Ingress
      folder: null            # by default, ~/.local/state/tokenlift/requests
      max_bytes: 67108864     # a full file is renamed, and a new one begun
      num_backups: null       # null keeps every file; a number deletes the older ones
    tenants: []               # none: no keys. For example:
    # tenants:
    # - name: web
    #   api_key_env: WEB_KEY            # the variable that holds its key
    #   api_key_file: ~/keys/web.txt    # or a file with one on each line, reread as it changes
    #   weight: 1                       # its share among tenants of one priority
    #   priority: 0                     # a higher one goes first, and evicts a lower one
    #   max_concurrent_requests: null
    #   tokens_per_minute: null
    #   max_queue_wait_s: null          # in place of the one under scheduling
    #   breaker_exempt: false
    #   operator: false                 # true: it sees every tenant's figures, and the diagnosis

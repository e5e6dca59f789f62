# Start the server with `tokenlift serve --config serve_config.yaml`. If you use Ray's `serve run` or
# `serve deploy`, run `tokenlift check` first. Tokenlift's settings are under `args`, at their defaults.
#
# A server has Ingresses, which handle HTTP; one Scheduler, which holds the queue; and Decoders,
# which are the replicas that run the model.

http_options:
  host: 127.0.0.1   # any address but loopback needs `tenants`
  port: 8000

# Ray Serve reads these only when it starts. A controller that is already running ignores changes.
controller_options:
  runtime_env:
    env_vars: &serve_mode
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"   # Linux only
      RAY_SERVE_ENABLE_HA_PROXY: "1"        # Linux only
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "1"   # so that Ctrl-C exits quickly
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"   # replace a frozen replica without draining it
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"   # faster polling would take CPU time from the engine
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "20"   # a busy machine's proxy needs this long to start
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "600"   # time for open streams when the Ingresses change
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: "120"   # close a connection that neither sends nor reads
      # HAProxy doesn't notice that a client has left while it splices the request's body. Ray has no
      # setting to turn splicing off, so that option is appended to the default value of this one.
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n    no option splice-request"
      # Keeps the machine's other users away from HAProxy's admin socket, from the moment it exists.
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
      id: HuggingFaceTB/SmolLM2-360M-Instruct   # a hub id, a folder, a GGUF file or REPO:Q4_K_M
      revision: null          # a branch, tag or commit on Hugging Face
      served_name: null       # the name that clients see; null uses the id
      aliases: []             # other names that requests may use
      chat_template: null     # Jinja text or a file, to replace the model's own template
      reply_format: auto      # the model's tool call format; auto finds it from the template
      max_context: auto       # prompt plus reply; auto: the model's own, if the KV cache holds it
      dtype: auto             # auto: as stored; or float32, bfloat16, float16
      quantization: none      # int8, int4 or fp8 rounds while loading; not for a quantized checkpoint
      tensor_parallel: 1      # split each Decoder over this many GPUs or processes, on one machine
      trust_remote_code: false   # true lets a model that transformers lacks run its own code
    engine:
      device: auto            # auto: cuda if there is a GPU; or cpu, cuda
      threads: auto           # CPU threads for each Decoder; auto divides the cores between them
      kv_cache_tokens: auto   # for each Decoder; auto: a quarter of the RAM, or what a GPU has left
      kv_cache_dtype: auto    # auto: 16 bits; int8 holds nearly twice the tokens, and changes replies
      prefix_cache: true      # reuse the KV cache between prompts that begin alike
      max_batch_size: null    # requests in one Decoder; null: 64, or 256 on a GPU; slo: fit tpot_ms
      max_step_tokens: auto   # tokens in one forward pass; auto: 512, or 2048 on a GPU
      packed_weights_folder: null   # on a CPU, keep packed weights here, so that later starts map them
      gpu_kernels: triton     # or xformers, for decode attention; or torch, which is the slowest
      strict_kernels: false   # true refuses to start if a GPU kernel fails its check
    ingress:
      replicas: 1             # each uses one core at most
      node_resource: null     # a Ray resource that marks their nodes and the Scheduler's; null: the head
      cors_origins: []        # origins of web pages that may call the server, or ["*"]
      allowed_hosts: []       # Host names besides localhost, for a loopback server with no tenants
      gateway_checks_keys: false   # true allows a public address with no tenants
      keep_alive_s: 15        # send a comment on a quiet stream this often; 0 turns that off
      client_timeout_s: 30    # time for a client to send its body, or to read the next chunk
    scheduling:
      batching: continuous    # or dynamic, or static
      max_queue_delay_ms: 0   # dynamic and static wait this long for a preferred batch size
      preferred_batch_sizes: []
      max_queue_wait_s: 60    # a request that would wait longer than this gets a 429
      max_queued: 1024        # so does a request that finds this many waiting
      ageing_s: 10            # a priority that is starved this long moves ahead of the next one up
    speculation:              # verify several draft tokens in one step; the text stays the same
      method: ngram           # ngram finds drafts in the request's own text; or draft, or none
      draft_model: null       # for method draft: a small model with the same tokenizer
      max_tokens: 8           # the most draft tokens for one request in one step
    limits:
      max_output_tokens: 4096   # a request's larger max_tokens is lowered to this
      max_body_bytes: 8388608
      max_memory_bytes: auto  # for the requests and replies in one Ingress; auto: 256 MiB, or 32 bodies
      max_beam_width: 0       # up to 16; 0 turns beam search off
    stored_responses:         # for previous_response_id; kept in the Scheduler's memory
      max_bytes: 268435456    # for all tenants together; 0 stores none
      max_age_s: 86400
    safety:
      banned_phrases: []      # phrases that no reply may contain, or a file with one on each line
      whole_words: false      # with true, banning "ass" still allows "class"
    slo:                      # latency goals, used for scheduling and for monitoring
      ttft_ms: 400            # time to the first token; limits the prefill queued in a Decoder
      tpot_ms: 50             # time between tokens; limits the prefill added to each step
    breaker:                  # decode new requests greedily while a Decoder is saturated
      enabled: true
      threshold: 0.85         # trip when the signal is above this
      delay_s: 10             # and has stayed there this long
      signal: weighted        # utilization times how full the Decoder is; raw: utilization alone
      action: greedy          # or lower_temperature
      temperature: 0.3        # used by lower_temperature
    autoscaling:
      min_replicas: 1         # Decoders; with 0, a request to an idle server waits for one to start
      max_replicas: auto      # auto: as many as the machines can hold
      target_queue_depth: 4   # ask for one Decoder for every this many waiting requests
      upscale_delay_s: 5
      downscale_delay_s: 300
      start_timeout_s: 600    # how long requests wait while there is no Decoder
      drain_timeout_s: 600    # how long a replica gets to finish its streams before it is removed
    failover:
      silence_timeout_s: 5    # move the streams off a Decoder that sends nothing for this long
      step_timeout_s: 30      # a Decoder exits if one step takes this long
    metrics:
      require_key: true       # on a server with tenants, false opens /metrics to anyone
    request_log:              # one JSON line for each request; each Ingress writes its own file
      folder: null            # null: ~/.local/state/tokenlift/requests
      max_bytes: 67108864     # at this size, the file is renamed and a new one is started
      num_backups: null       # how many full files to keep; null keeps them all
    tenants: []               # teams with API keys; with none, requests need no key. For example:
    # tenants:
    # - name: web
    #   api_key_env: WEB_KEY            # the environment variable that holds its key
    #   api_key_file: ~/keys/web.txt    # or a file with a key on each line, reread when it changes
    #   weight: 1                       # its share of tokens among tenants of the same priority
    #   priority: 0                     # a higher priority starts first, and preempts a lower one
    #   max_concurrent_requests: null
    #   tokens_per_minute: null
    #   max_queue_wait_s: null          # overrides scheduling.max_queue_wait_s
    #   breaker_exempt: false
    #   operator: false                 # true shows it every tenant's figures, and the diagnosis

# One pod with one GPU, and no operator. See docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata: {name: tokenlift}
data:
  serve_config.yaml: |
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
        model: {id: unsloth/Meta-Llama-3.1-8B-Instruct, max_context: 32768}
        speculation: {method: draft, draft_model: unsloth/Llama-3.2-1B-Instruct}
        engine: {device: cuda}
        request_log: {folder: /state/tokenlift/requests}
        tenants:
        - {name: default, api_key_file: /keys/default}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tokenlift-models}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tokenlift-state}   # the request log
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: tokenlift}
spec:
  replicas: 1
  selector:
    matchLabels: {app: tokenlift}
  strategy: {type: Recreate}   # the claims attach to one node at a time
  template:
    metadata:
      labels: {app: tokenlift}
    spec:
      terminationGracePeriodSeconds: 180   # the pause below, --grace, and Ray's own exit
      # By default, each start would open the request log's files to the group.
      securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
      - name: tokenlift
        image: tokenlift:0.1.0
        command: [tokenlift, serve, --config, /config/serve_config.yaml, --grace, "120"]
        env:
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: tokenlift-hub, key: token, optional: true}
        ports:
        - {name: http, containerPort: 8000}
        resources:
          requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
        lifecycle:
          preStop:   # until the Service has stopped sending requests here
            exec: {command: [sleep, "5"]}
        startupProbe:   # the first start downloads the weights
          httpGet: {path: /health, port: http}
          failureThreshold: 120
        readinessProbe:
          httpGet: {path: /ready, port: http}
          periodSeconds: 5
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {path: /health, port: http}
          timeoutSeconds: 5
          failureThreshold: 6
        volumeMounts:
        - {name: config, mountPath: /config, readOnly: true}
        - {name: weights, mountPath: /weights}
        - {name: state, mountPath: /state}
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
      - {name: config, configMap: {name: tokenlift}}
      - {name: weights, persistentVolumeClaim: {claimName: tokenlift-models}}
      - {name: state, persistentVolumeClaim: {claimName: tokenlift-state}}
      - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
      - {name: keys, secret: {secretName: tokenlift-keys}}
---
apiVersion: v1
kind: Service
metadata: {name: tokenlift}
spec:
  selector: {app: tokenlift}
  ports:
  - {name: http, port: 8000, targetPort: http}

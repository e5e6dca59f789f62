# A Ray cluster on Kubernetes, whose GPU workers come and go with the queue. See docs/deploying.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tokenlift-state}   # the request log
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: ray.io/v1
kind: RayService
metadata: {name: tokenlift}
spec:
  # After an upgrade, the old cluster stays this long for its streams.
  rayClusterDeletionDelaySeconds: 600
  serveConfigV2: |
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
        # The head sees no GPU while the workers are scaled to zero, so it is told the device.
        engine: {device: cuda, threads: 4}
        ingress: {replicas: 2}
        autoscaling: {min_replicas: 1, max_replicas: 4, start_timeout_s: 1200}
        request_log: {folder: /state/tokenlift/requests}
        tenants:
        - {name: default, api_key_file: /keys/default}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 60}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}   # no Decoder here
      template:
        metadata:
          labels: {app: tokenlift-head}
        spec:
          affinity:   # in an upgrade two heads write the request log, whose claim attaches to one node
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
              - labelSelector: {matchLabels: {app: tokenlift-head}}
                topologyKey: kubernetes.io/hostname
          # By default, each start would open the request log's files to the group.
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
          - name: head
            image: tokenlift:0.1.0
            env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}   # or Ray could count its node's GPUs
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenlift-hub, key: token, optional: true}
            ports:
            - {name: gcs-server, containerPort: 6379}
            - {name: dashboard, containerPort: 8265}
            - {name: serve, containerPort: 8000}
            resources:
              requests: {cpu: "6", memory: 12Gi}
              limits: {cpu: "6", memory: 12Gi}
            # KubeRay itself asks the head's proxy whether it can take requests.
            startupProbe:
              httpGet: {path: /api/gcs_healthz, port: 8265}
              failureThreshold: 30
            readinessProbe:
              httpGet: {path: /api/gcs_healthz, port: 8265}
              timeoutSeconds: 5
            livenessProbe:
              httpGet: {path: /api/local_raylet_healthz, port: 52365}
              timeoutSeconds: 5
              failureThreshold: 12
            volumeMounts:
            - {name: weights, mountPath: /weights}
            - {name: state, mountPath: /state}   # the Ingresses run here
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: keys, mountPath: /keys, readOnly: true}
          volumes:
          - name: weights   # the head needs only configs and tokenizers
            ephemeral:
              volumeClaimTemplate:
                spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
          - {name: state, persistentVolumeClaim: {claimName: tokenlift-state}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
          - {name: keys, secret: {secretName: tokenlift-keys}}
    workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: {fsGroup: 1000}
          tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
          - name: worker
            image: tokenlift:0.1.0
            env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenlift-hub, key: token, optional: true}
            resources:
              requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
              limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
            startupProbe:
              httpGet: {path: /api/local_raylet_healthz, port: 52365}
              failureThreshold: 30
            # Ready means that its proxy can take requests: it has one while it has a Decoder.
            readinessProbe:
              httpGet: {path: /-/healthz, port: 8000}
              periodSeconds: 2
              timeoutSeconds: 2
              failureThreshold: 1
            livenessProbe:
              httpGet: {path: /api/local_raylet_healthz, port: 52365}
              timeoutSeconds: 5
              failureThreshold: 12
            volumeMounts:
            - {name: weights, mountPath: /weights}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: keys, mountPath: /keys, readOnly: true}
          volumes:
          - name: weights   # each pod downloads its own
            ephemeral:
              volumeClaimTemplate:
                spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 200Gi}}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
          - {name: keys, secret: {secretName: tokenlift-keys}}

# A Ray cluster on Kubernetes, whose GPU workers come and go with the queue. See docs/deploying.md.

# Each front pod, which runs an Ingress, keeps its request log on a claim of its own.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tokenlift-front-a}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tokenlift-front-b}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: tokenlift-front}
spec:
  minAvailable: 1   # `maxUnavailable` doesn't work for the pods of a RayCluster
  selector: {matchLabels: {app: tokenlift-front}}
---
apiVersion: ray.io/v1
kind: RayService
metadata: {name: tokenlift}
spec:
  # After an upgrade, the old cluster stays this long for its streams.
  rayClusterDeletionDelaySeconds: 600
  excludeHeadPodFromServeSvc: true   # so no connection runs through the head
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
      deployments: [{name: Ingress, max_replicas_per_node: 1}]
      args:
        model: {id: unsloth/Meta-Llama-3.1-8B-Instruct, max_context: 32768}
        speculation: {method: draft, draft_model: unsloth/Llama-3.2-1B-Instruct}
        # The head sees no GPU while the workers are scaled to zero, so it is told the device.
        engine: {device: cuda, threads: 4}
        ingress: {replicas: 2, node_resource: front}
        autoscaling: {min_replicas: 1, max_replicas: 4, start_timeout_s: 1200}
        request_log: {folder: /state/tokenlift/requests}
        tenants:
        - {name: default, api_key_file: /keys/default}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    gcsFaultToleranceOptions:   # the cluster outlasts its head. See redis.yaml.
      redisAddress: tokenlift-redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: tokenlift-redis, key: password}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 60}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}   # no Decoder here
      template:
        spec:
          securityContext: {fsGroup: 1000}
          containers:
          - name: head
            image: tokenlift:0.1.0
            env: &without_gpus
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}   # or Ray could count its node's GPUs
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenlift-hub, key: token, optional: true}
            ports:
            - {name: gcs-server, containerPort: 6379}
            - {name: dashboard, containerPort: 8265}
            - {name: serve, containerPort: 8000}
            resources:
              requests: {cpu: "2", memory: 12Gi}
              limits: {cpu: "2", memory: 12Gi}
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
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: keys, mountPath: /keys, readOnly: true}
          volumes:
          - &small_weights   # only configs and tokenizers
            name: weights
            ephemeral:
              volumeClaimTemplate:
                spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
          - {name: keys, secret: {secretName: tokenlift-keys}}
    workerGroupSpecs:
    - groupName: front-a
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: &front_node
        num-cpus: "0"
        resources: '"{\"front\": 1}"'
      template:
        metadata:
          labels: {app: tokenlift-front, front: a}
        spec:
          affinity:
            podAffinity:   # in an upgrade two pods write to the claim, which attaches to one node
              requiredDuringSchedulingIgnoredDuringExecution:
              - labelSelector: {matchLabels: {app: tokenlift-front, front: a}}
                topologyKey: kubernetes.io/hostname
            podAntiAffinity:
              preferredDuringSchedulingIgnoredDuringExecution:
              - weight: 100
                podAffinityTerm:
                  labelSelector: {matchLabels: {app: tokenlift-front, front: b}}
                  topologyKey: kubernetes.io/hostname
          # By default, each start would open the request log's files to the group.
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
          - &front
            name: front
            image: tokenlift:0.1.0
            env: *without_gpus
            resources:
              requests: {cpu: "3", memory: 8Gi}
              limits: {cpu: "3", memory: 8Gi}
            startupProbe: &raylet_has_started
              httpGet: {path: /api/local_raylet_healthz, port: 52365}
              failureThreshold: 30
            # A pod has a proxy while it runs an Ingress, the Scheduler or a Decoder.
            readinessProbe: &proxy_takes_requests
              httpGet: {path: /-/healthz, port: 8000}
              periodSeconds: 2
              timeoutSeconds: 2
              failureThreshold: 1
            livenessProbe: &raylet_is_alive
              httpGet: {path: /api/local_raylet_healthz, port: 52365}
              timeoutSeconds: 5
              failureThreshold: 12
            volumeMounts:
            - {name: weights, mountPath: /weights}
            - {name: state, mountPath: /state}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: keys, mountPath: /keys, readOnly: true}
          volumes:
          - *small_weights
          - {name: state, persistentVolumeClaim: {claimName: tokenlift-front-a}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
          - {name: keys, secret: {secretName: tokenlift-keys}}
    - groupName: front-b
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: *front_node
      template:
        metadata:
          labels: {app: tokenlift-front, front: b}
        spec:
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
              - labelSelector: {matchLabels: {app: tokenlift-front, front: b}}
                topologyKey: kubernetes.io/hostname
            podAntiAffinity:
              preferredDuringSchedulingIgnoredDuringExecution:
              - weight: 100
                podAffinityTerm:
                  labelSelector: {matchLabels: {app: tokenlift-front, front: a}}
                  topologyKey: kubernetes.io/hostname
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
          - *front
          volumes:
          - *small_weights
          - {name: state, persistentVolumeClaim: {claimName: tokenlift-front-b}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
          - {name: keys, secret: {secretName: tokenlift-keys}}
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
            startupProbe: *raylet_has_started
            readinessProbe: *proxy_takes_requests
            livenessProbe: *raylet_is_alive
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

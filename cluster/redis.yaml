# Keeps the state of rayservice.yaml's cluster, for a new head to take over. See docs/deploying.md.
apiVersion: v1
kind: Service
metadata: {name: tokenlift-redis}
spec:
  selector: {app: tokenlift-redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: tokenlift-redis}
spec:
  serviceName: tokenlift-redis
  selector: {matchLabels: {app: tokenlift-redis}}
  template:
    metadata:
      labels: {app: tokenlift-redis}
    spec:
      containers:
      - name: redis
        image: redis:7.2
        args: [--appendonly, "yes", --requirepass, $(PASSWORD)]
        env:
        - name: PASSWORD
          valueFrom:
            secretKeyRef: {name: tokenlift-redis, key: password}
        ports: [{name: redis, containerPort: 6379}]
        readinessProbe: {tcpSocket: {port: 6379}}
        resources:
          requests: {cpu: 250m, memory: 1Gi}
        volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
  - metadata: {name: data}
    spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 4Gi}}}

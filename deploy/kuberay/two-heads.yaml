# In place of cluster.yaml: a Ray cluster whose GCS outlives the head's pod. A second head stands by on the same Redis, and
# a forwarder beside each worker follows whichever leads. See redis.yaml for the secrets.
#
# The operator knows only its own head. A new worker's pod waits until that head is back. Delete the standby's Deployment
# with the RayCluster, or it fills Redis again and the next cluster inherits this one's state.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: muster
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: ray-token}
  gcsFaultToleranceOptions:
    redisAddress: muster-redis:6379
    externalStorageNamespace: muster
    redisPassword:
      valueFrom:
        secretKeyRef: {name: muster-redis, key: password}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        containers:
          - name: ray-head
            image: muster-ray:0.3.0
            env:
              - {name: RAY_ENABLE_GCS_LEADER_ELECTION, value: "1"}
            # The operator's own probes ask for a raylet that has joined, which a passive head's has not.
            readinessProbe:
              httpGet: {path: /readyz, port: 6379}
            livenessProbe:
              httpGet: {path: /healthz, port: 6379}
              initialDelaySeconds: 60
            resources:
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 0
      maxReplicas: 10
      rayStartParams:
        address: 127.0.0.2:6379
        node-ip-address: $POD_IP
      template:
        spec:
          initContainers:
            - name: forwarder
              image: muster:0.3.0
              restartPolicy: Always
              command: [muster, forward, --listen, "127.0.0.2:6379", --gcs, "muster-head-svc:6379,muster-standby:6379"]
              env:
                - name: MUSTER_TOKEN
                  valueFrom:
                    secretKeyRef: {name: ray-token, key: auth_token}
          containers:
            - name: ray-worker
              image: rayproject/ray:2.61.0
              env:
                - {name: RAY_ADDRESS, value: "127.0.0.2:6379"}
                - name: POD_IP
                  valueFrom:
                    fieldRef: {fieldPath: status.podIP}
              resources:
                limits: {cpu: "4", memory: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: muster-standby
spec:
  selector:
    app.kubernetes.io/name: muster-standby
  ports:
    - {name: gcs, port: 6379}
    - {name: dashboard, port: 8265}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: muster-standby
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: muster-standby
  template:
    metadata:
      labels:
        app.kubernetes.io/name: muster-standby
    spec:
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {ray.io/cluster: muster, ray.io/node-type: head}
      containers:
        - name: ray-head
          image: muster-ray:0.3.0
          command: [ray, start, --head, --block, --num-cpus=0, --dashboard-host=0.0.0.0, --redis-password=$(REDIS_PASSWORD)]
          env:
            - {name: RAY_ENABLE_GCS_LEADER_ELECTION, value: "1"}
            - {name: RAY_REDIS_ADDRESS, value: "muster-redis:6379"}
            - {name: RAY_external_storage_namespace, value: muster}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: ray-token, key: auth_token}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: muster-redis, key: password}
          readinessProbe:
            httpGet: {path: /readyz, port: 6379}
          resources:
            limits: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}

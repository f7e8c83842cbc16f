# A Ray cluster whose head runs Muster's GCS. Only the head's image differs from stock. See redis.yaml for the secrets.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: muster
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: ray-token}
  gcsFaultToleranceOptions:
    redisAddress: muster-redis:6379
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
            resources:
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 0
      maxReplicas: 10
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: rayproject/ray:2.61.0
              resources:
                limits: {cpu: "4", memory: 8Gi}

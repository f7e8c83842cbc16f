# Where the head's state outlives the head. First make the two secrets:
#   kubectl create secret generic muster-redis --from-literal=password=$(openssl rand -hex 32)
#   kubectl create secret generic ray-token --from-literal=auth_token=$(openssl rand -hex 32)
apiVersion: v1
kind: Service
metadata:
  name: muster-redis
spec:
  selector:
    app.kubernetes.io/name: muster-redis
  ports:
    - name: redis
      port: 6379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: muster-redis
spec:
  serviceName: muster-redis
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: muster-redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: muster-redis
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
      containers:
        - name: redis
          image: redis:7.2
          command: [redis-server, --requirepass, $(REDIS_PASSWORD), --appendonly, "yes", --appendfsync, always]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: muster-redis, key: password}
          readinessProbe:
            tcpSocket: {port: 6379}
          volumeMounts:
            - name: data
              mountPath: /data
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}

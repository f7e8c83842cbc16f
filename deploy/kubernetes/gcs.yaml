# The GCS. First make its token:
#   kubectl create secret generic muster-token --from-literal=token=$(openssl rand -hex 32)
apiVersion: v1
kind: Service
metadata:
  name: muster-gcs
spec:
  selector:
    app.kubernetes.io/name: muster-gcs
  ports:
    - name: gcs
      port: 7379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: muster-gcs
spec:
  serviceName: muster-gcs
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: muster-gcs
  template:
    metadata:
      labels:
        app.kubernetes.io/name: muster-gcs
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: gcs
          image: muster:0.2.0
          command: [gcs, --listen, "0.0.0.0:7379", --log-format, json]
          env:
            - name: MUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: muster-token, key: token}
          ports:
            - name: gcs
              containerPort: 7379
          # A large store is read and checked before the port answers.
          startupProbe:
            httpGet: {path: /healthz, port: gcs, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: gcs, scheme: HTTPS}
          livenessProbe:
            httpGet: {path: /healthz, port: gcs, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - name: state
              mountPath: /var/lib/muster
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}

# Three members of the GCS, of which any one may be lost. Clients use the service muster-gcs.
# First make the cluster's token:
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
# Gives each member a name. They must find each other before any can be ready.
apiVersion: v1
kind: Service
metadata:
  name: muster-members
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: muster-gcs
  ports:
    - name: gcs
      port: 7379
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: muster-gcs
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: muster-gcs
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: muster-gcs
spec:
  serviceName: muster-members
  replicas: 3
  podManagementPolicy: Parallel
  minReadySeconds: 10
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
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: muster-gcs
      containers:
        - name: gcs
          image: muster:0.3.0
          command: [gcs, --listen, "0.0.0.0:7379", --log-format, json]
          env:
            - name: MUSTER_MEMBERS
              value: muster-gcs-0.muster-members,muster-gcs-1.muster-members,muster-gcs-2.muster-members
            - name: MUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: muster-token, key: token}
          ports:
            - name: gcs
              containerPort: 7379
          # A member has no certificate until the group is founded, so these two ask only whether it listens.
          startupProbe:
            tcpSocket: {port: gcs}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            tcpSocket: {port: gcs}
          readinessProbe:
            httpGet: {path: /readyz, port: gcs, scheme: HTTPS}
            periodSeconds: 2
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

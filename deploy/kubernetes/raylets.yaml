# A raylet on every node. Once the GCS runs, give them its pin and a token of their own:
#   muster() { kubectl exec muster-gcs-0 -- muster "$@"; }
#   kubectl create configmap muster-pin --from-literal=pin=$(muster status --json | grep -o 'sha256:[0-9a-f]*')
#   kubectl create secret generic muster-node-token --from-literal=token=$(muster token create --user k8s --role node)
# All commands share one account, so those in one pod can reach each other. None reaches its raylet.
# As it is here, commands get no cgroups, and one that uses too much memory ends the whole pod. See cgroups.patch.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: muster-raylet
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: muster-raylet
  template:
    metadata:
      labels:
        app.kubernetes.io/name: muster-raylet
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: raylet
          image: muster:0.3.0
          command: [raylet, --listen, "0.0.0.0:7380", --log-format, json, --run-as, muster]
          env:
            - name: MUSTER_GCS
              value: muster-gcs-0.muster-members,muster-gcs-1.muster-members,muster-gcs-2.muster-members
            - name: MUSTER_HOME
              value: /root/.muster
            - name: MUSTER_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: MUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: muster-node-token, key: token}
            - name: MUSTER_PIN
              valueFrom:
                configMapKeyRef: {name: muster-pin, key: pin}
          ports:
            - name: raylet
              containerPort: 7380
          # There is no liveness probe: a raylet waits for the GCS without limit, and a restart would end its work.
          readinessProbe:
            httpGet: {path: /healthz, port: raylet, scheme: HTTPS}
          # The raylet offers what these limits allow.
          resources:
            limits: {cpu: "4", memory: 8Gi}
          # Root only in order to start, watch and end commands under another account than its own.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, KILL, SETGID, SETUID, SYS_PTRACE]}
          volumeMounts:
            # Anyone may write to an emptyDir, so it lies where only root can reach it.
            - name: output
              mountPath: /root/.muster
            # The default of 64 MiB is too small for PyTorch's loaders and NCCL.
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: output
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory}

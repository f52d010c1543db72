# For Kubernetes 1.30 or later. Checked against its schemas, and the container's command is tested on a CPU, but the
# project has never run this on a cluster.
# Push an image built from the Dockerfile, name it below, and then:
#   kubectl create secret generic lockstep-keys --from-file=keys.txt
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lockstep
spec:
  serviceName: lockstep-replicas
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: lockstep}
  template:
    metadata:
      labels: {app: lockstep}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140  # the pause below, then --drain-seconds
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lockstep
          image: lockstep:0.1.0
          # Replicas give the same bits only from the same files: pin a commit, as in hf:owner/repo@commit.
          args:
            - serve
            - hf:Qwen/Qwen3-8B
            - --device=cuda
            - --host=0.0.0.0
            - --port=8000
            - --api-key-file=/keys/keys.txt
            - --public-metrics  # an annotated scrape cannot send a key
            - --drain-seconds=120
          env:
            - {name: HF_HOME, value: /models}
            - {name: TMPDIR, value: /models}  # the root file system is read-only
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}  # where GKE mounts the driver
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hugging-face, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
          # /health answers while the model downloads and loads, so no start-up probe is needed.
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # lets the Service drop this replica before it refuses requests
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: lockstep-keys}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector: {app: lockstep}
  sessionAffinity: ClientIP  # a client's next turn finds its prefix cached
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Gives each replica a name of its own, for a proxy that routes by conversation.
apiVersion: v1
kind: Service
metadata:
  name: lockstep-replicas
spec:
  clusterIP: None
  selector: {app: lockstep}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lockstep
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: lockstep}

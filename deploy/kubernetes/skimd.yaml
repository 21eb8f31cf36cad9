# One pod for each GPU. Push the image to your registry and name it below. Then:
#   kubectl create secret generic skimd --from-literal=SKIMD_API_KEY=... [--from-literal=HF_TOKEN=...]
#   kubectl apply -f skimd.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: skimd
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # There may be no spare GPU.
  progressDeadlineSeconds: 3900
  selector:
    matchLabels: {app: skimd}
  template:
    metadata:
      labels: {app: skimd}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 140 # More than preStop and SKIMD_SHUTDOWN_TIMEOUT together.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: skimd
          image: skimd:0.2.0
          env:
            - {name: SKIMD_MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct}
            - {name: SKIMD_DEVICE, value: cuda}
            - {name: SKIMD_LOG_FORMAT, value: json}
            - {name: SKIMD_SHUTDOWN_TIMEOUT, value: "120"}
          envFrom:
            - secretRef: {name: skimd}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # An hour to download and load.
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            failureThreshold: 3
          lifecycle:
            preStop: # Serve on until every proxy has heard that the pod is going. Needs Kubernetes 1.30.
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /cache}
      volumes:
        - name: models # A shared claim in its place saves each pod the download.
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: skimd
  labels: {app: skimd}
spec:
  selector: {app: skimd}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: skimd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: skimd}

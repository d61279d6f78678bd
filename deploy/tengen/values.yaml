image:
  # Build it from the Dockerfile and push it to your own registry.
  repository: tengen
  # Defaults to the chart's appVersion, with -cuda added when gpus is above 0.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A Hub id, or a folder in one of extraVolumes.
  id: HuggingFaceTB/SmolLM2-360M-Instruct
  # Name a commit, so that every replica serves the same weights.
  revision: main

replicas: 1

# GPUs for each pod. There is one shard for each.
gpus: 0
# Shards for each pod when there are no GPUs.
cpuShards: 1

# Threads follow the CPU limit, and the KV cache follows the memory limit.
resources:
  limits:
    cpu: "4"
    memory: 8Gi

# More flags and variables: see docs/flags.md. The variables also reach the download container.
extraArgs: []
extraEnv: []

# Each is read from an existing Secret, or from one that the chart makes of `value`.
hfToken:
  existingSecret: ""
  key: hf-token
  value: ""
apiKey:
  existingSecret: ""
  key: api-key
  value: ""
# A Secret with one `name:key` on each line. Running pods follow its changes.
apiKeysFile:
  existingSecret: ""
  key: api-keys

# The model cache. With neither a claim nor a size it is an emptyDir, which each new pod fills.
cache:
  existingClaim: ""
  size: ""
  storageClass: ""
  accessMode: ReadWriteMany

# Shards exchange activations here. It counts against the memory limit as it fills.
shmSize: 1Gi

# Both address families, or IPv4 alone where the kernel has no IPv6.
hostname: "::"
port: 8080

service:
  type: ClusterIP
  port: 80
  annotations: {}

# Seconds that loading the model may take.
startupTimeout: 1800

drain:
  # Seconds for which a terminating pod still takes requests, while routing catches up.
  delay: 5
  # Seconds from SIGTERM until open requests are ended. The pod's grace period is 10 more.
  timeout: 90

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# With no spare GPU for a new pod, set rollingUpdate to {maxSurge: 0, maxUnavailable: 1}.
strategy:
  type: RollingUpdate

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs an adapter that offers tgi_queue_size through the custom metrics API.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Waiting requests for each pod, on average.
  queueSize: 4

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]

extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
serviceAccountName: ""
priorityClassName: ""
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []

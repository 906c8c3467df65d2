image:
  # Required: where you pushed the Dockerfile's `server` target.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Ignored while autoscaling is on.
replicas: 2
# true: an upgrade starts a new replica before it stops an old one, and hangs if there is no GPU for it.
spareCapacity: false

# gpu or cpu.
device: gpu
gpu:
  # For each replica.
  count: 1
  resourceName: nvidia.com/gpu
  runtimeClassName: ""

resources:
  requests:
    # Also the number of threads with which the network runs on the CPU.
    cpu: 4
  limits:
    memory: 16Gi
memory:
  # For the volumes of all jobs, and so the length of the queue.
  budget: 8Gi
  # What the limit must leave beside the budget, for libtorch, the network and gRPC.
  reserve: 6Gi

# How long the models may take to load and pass their check.
startupSeconds: 600
drain:
  # A stopping replica serves on for this long, while its address leaves the Services and DNS.
  delaySeconds: 10
  # Then its admitted jobs get this long.
  timeoutSeconds: 120
# Clients reconnect this often, which is how they find new replicas.
maxConnectionAgeSeconds: 60
# Other flags of stillvox-server, such as {max-calls: 256, log-level: warning}.
flags: {}
# More variables for the server, in a container's form: [{name: CUDA_MODULE_LOADING, value: EAGER}].
# One with the name of one of the chart's replaces it.
extraEnv: []

models:
  # A PersistentVolumeClaim with model folders, to serve instead of the image's models.
  claimName: ""
  subPath: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt.
  secretName: ""
  # true: the Secret has no ca.crt, and the system's authorities verify the certificate.
  publicAuthority: false
  # A name in the certificate, for the probes and the chart's clients. NAME.NAMESPACE.svc if empty.
  serverName: ""
  # A Secret with the same three keys. The server then demands client certificates from its ca.crt,
  # and the probes and the chart's clients present its tls.crt.
  clientSecretName: ""
  allowPlaintext: false
auth:
  # A Secret with `tokens`, one a line, and `token`, the one that the chart's clients send.
  secretName: ""
  allowUnauthenticated: false

service:
  type: ClusterIP
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may send jobs, besides the gateway, the DICOM node and the load test.
  clients:
    - podSelector: {}
  # Peers that may read /metrics.
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# Needs the Prometheus Operator.
monitoring:
  enabled: false
  # For the ServiceMonitor and PrometheusRule, so that your Prometheus selects them.
  labels: {}
  intervalSeconds: 15
  alerts:
    enabled: true
    backlogSeconds: 5
    refusedFraction: 0.05
    failedFraction: 0.01
  dashboard:
    enabled: true
    # For the ConfigMap, so that Grafana's sidecar loads it.
    labels:
      grafana_dashboard: "1"

# Needs KEDA and monitoring. The target that asks for the most replicas wins.
autoscaling:
  enabled: false
  # Such as http://prometheus-operated.monitoring.svc:9090.
  prometheusAddress: ""
  minReplicas: 2
  maxReplicas: 8
  backlogSeconds: 1
  refusedFraction: 0.01
  busyFraction: 0.7
  # How long the load must have been low before a replica goes.
  scaleDownSeconds: 600

podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}

# stillvox-mrd, for scanners.
gateway:
  enabled: false
  image:
    # Where you pushed the `gateway` target. The server's image works too, and is used if empty.
    repository: ""
    tag: ""
  replicas: 2
  # Required: the address ranges that may connect. MRD has no encryption or authentication.
  scanners: []
  service:
    type: ClusterIP
    annotations: {}
  # Defaults of the scanner's parameters, such as {strength: 0.8}.
  parameters: {}
  extraEnv: []
  maxConnections: 4
  connectionMemory: 2Gi
  drainSeconds: 300
  resources:
    requests:
      cpu: 1
    limits:
      memory: 9Gi
  nodeSelector: {}
  tolerations: []

# stillvox-dicom, for scanners and archives that send DICOM. It runs from the server's image.
dicom:
  enabled: false
  # Required: who may connect, each as AE@ADDRESS/BITS. The title * is any.
  callers: []
  service:
    type: ClusterIP
    annotations: {}
  tls:
    # A Secret with tls.crt and tls.key, for the callers' connections.
    secretName: ""
    # true: callers must show a certificate from that Secret's ca.crt.
    clientCertificates: false
  # The title under which results are sent.
  aeTitle: STILLVOX
  # Required: where they go.
  forward:
    aeTitle: ""
    host: ""
    port: 104
    # NetworkPolicy peers that the host may be. If empty, the node can reach that port anywhere.
    peers: []
    tls:
      # A Secret whose ca.crt verifies the destination.
      secretName: ""
      # true: the node shows that Secret's tls.crt.
      clientCertificate: false
  # true: either DICOM link may do without TLS.
  allowPlaintext: false
  # Rules such as "SeriesDescription=*t1*".
  take: []
  skip: []
  # Other flags of stillvox-dicom, such as {quiet-time: 30, strength: 0.8}.
  flags: {}
  extraEnv: []
  # It holds patient data: choose a class that encrypts.
  spool:
    size: 32Gi
    storageClassName: ""
  # For the process that reads and writes a series. The limit must leave 1Gi beside it.
  seriesMemory: 8Gi
  drainSeconds: 30
  # With monitoring: an alert fires when a series has waited this long.
  stuckSeconds: 1800
  resources:
    requests:
      cpu: 1
    limits:
      memory: 9Gi
  nodeSelector: {}
  tolerations: []

# The Job that `helm test` runs.
loadTest:
  enabled: true
  # Each is a --job of stillvox-load.
  jobs: ["128"]
  clients: 8
  durationSeconds: 60
  extraEnv: []
  resources:
    requests:
      cpu: 2
    limits:
      memory: 4Gi

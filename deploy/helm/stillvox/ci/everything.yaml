# Every option on.
image: {repository: registry.example/stillvox, tag: latest, pullPolicy: Always, pullSecrets: [registry]}
gpu: {count: 2, runtimeClassName: nvidia}
flags: {max-calls: 256, max-batch-voxels: 4194304, stall-timeout: 1m, default-model: default}
extraEnv: [{name: CUDA_CACHE_PATH, value: /tmp/kernels}]
models: {claimName: stillvox-models, subPath: released}
tls: {secretName: stillvox-tls, clientSecretName: stillvox-client-tls}
auth: {secretName: stillvox-tokens}
service: {type: LoadBalancer, annotations: {example.org/internal: "true"}}
networkPolicy:
  clients:
    - ipBlock: {cidr: 192.0.2.0/24}
monitoring: {enabled: true, labels: {release: prometheus}}
autoscaling: {enabled: true, prometheusAddress: "http://prometheus-operated.monitoring.svc:9090"}
podAnnotations: {example.org/owner: radiology}
priorityClassName: clinical
nodeSelector: {example.org/pool: gpu}
tolerations: [{key: dedicated, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: example.org/retired, operator: DoesNotExist}]
gateway:
  enabled: true
  image: {repository: registry.example/stillvox-gateway}
  scanners: [198.51.100.0/24]
  service: {type: LoadBalancer, annotations: {example.org/internal: "true"}}
  extraEnv: [{name: TZ, value: UTC}]
  parameters: {strength: 0.8, sendwarnings: false}
  nodeSelector: {example.org/pool: edge}
  tolerations: [{key: edge, operator: Exists}]
dicom:
  enabled: true
  callers: ["MR1@198.51.100.7/32", "*@192.0.2.0/24"]
  service: {type: LoadBalancer, annotations: {example.org/internal: "true"}}
  tls: {secretName: stillvox-dicom-tls, clientCertificates: true}
  forward:
    aeTitle: PACS
    host: pacs.example
    port: 2762
    peers: [{ipBlock: {cidr: 192.0.2.9/32}}]
    tls: {secretName: stillvox-pacs-tls, clientCertificate: true}
  take: ["Modality=MR"]
  skip: ["SeriesDescription=*scout*"]
  flags: {quiet-time: 30, strength: 0.8}
  extraEnv: [{name: TZ, value: UTC}]
  spool: {size: 100Gi, storageClassName: encrypted}
  nodeSelector: {example.org/pool: edge}
  tolerations: [{key: edge, operator: Exists}]
loadTest: {jobs: ["256", "128,priority=urgent,rate=1"]}

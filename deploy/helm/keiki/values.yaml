# What `make image` builds, in a registry of yours, such as registry.example/keiki:0.1.0.
image: ""
imagePullSecrets: []

# A Secret with an entry for each tenant, which has a key on each line.
keysSecret: keiki-keys
# The tenant with whose first key the gateways ask the nodes how they stand.
operator: default

# What each node pulls and warms, as NAME=IMAGE. The first is the default. A workspace from
# git needs `python`.
templates: []
# A Secret of the type kubernetes.io/dockerconfigjson, for those images.
registrySecret: ""

# Whether the pods' addresses are IPv6.
ipv6: false

node:
  # The least, if the nodes are scaled automatically.
  replicas: 3
  # Further options of `keiki serve`, such as --allow=pip or --max-sandboxes=200.
  args: []
  env: []
  kvm:
    # What your device plugin calls /dev/kvm. With "" the container is privileged instead.
    resource: devices.kubevirt.io/kvm
    # The group that may open it on the hosts, unless everybody may.
    group: null
  # A node takes sandboxes until this is used up.
  memory: 16Gi
  cpu: 4
  storage: 200Gi
  storageClassName: null
  # The time to pause every live sandbox to disk.
  terminationGracePeriodSeconds: 600
  # A paused sandbox resumes only on its own model of processor, so choose hosts of one.
  nodeSelector: {}
  tolerations: []
  autoscaling:
    enabled: true
    maxReplicas: 10
    # Nodes are added while less than this part of their memory, or of their CPU time, is free.
    freePercent: 30

gateway:
  replicas: 2
  # A Secret of the type kubernetes.io/tls. Without one the gateways speak plain HTTP.
  tlsSecret: ""
  serviceType: ClusterIP
  port: 7483
  # The time for the streams that are open to end.
  terminationGracePeriodSeconds: 120
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 2Gi}

# Lets only the gateways reach the nodes, and these peers, such as Prometheus.
networkPolicy:
  enabled: true
  from: []

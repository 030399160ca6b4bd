{{- $labels := include "keiki.labels" (list .Release.Name "node") }}
{{- $node := .Values.node }}
# The gateways watch its EndpointSlices.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "keiki.nodes" . }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 7483}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "keiki.nodes" . }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $node.autoscaling.enabled }}
  replicas: {{ $node.replicas }}
  {{- end }}
  serviceName: {{ include "keiki.nodes" . }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ $node.terminationGracePeriodSeconds }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ merge (dict "kubernetes.io/arch" "amd64") $node.nodeSelector | toJson }}
      tolerations: {{ toJson $node.tolerations }}
      topologySpreadConstraints: {{- include "keiki.spread" (list .Release.Name "node") | nindent 8 }}
      securityContext:
        {{- include "keiki.user" . | nindent 8 }}
        fsGroupChangePolicy: OnRootMismatch
        {{- with $node.kvm.group }}
        supplementalGroups: [{{ int64 . }}]
        {{- end }}
      containers:
        - name: keiki
          image: {{ include "keiki.image" . }}
          args:
            - serve
            - --listen={{ .Values.ipv6 | ternary "[::]" "0.0.0.0" }}:7483
            - --node=$(POD_NAME)
            - --keys=/etc/keiki/keys
            - {{ printf "--operator=%s" .Values.operator | quote }}
            - {{ join "," .Values.templates | required "set templates to at least one NAME=IMAGE" | printf "--template=%s" | quote }}
            {{- range $node.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # Beneath the volume's root, which the kubelet opens to a group.
            - {name: KEIKI_HOME, value: /var/lib/keiki/home}
            {{- if .Values.registrySecret }}
            - {name: DOCKER_CONFIG, value: /etc/keiki/registry}
            {{- end }}
            {{- range $node.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 7483}
          # The first start pulls and warms the templates.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          # No probe restarts a node that is only slow, since that would lose its live sandboxes.
          # A node that is not ready gets no new sandboxes, and keeps those that it has.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: {{ quote $node.cpu }}
              memory: {{ quote $node.memory }}
            limits:
              memory: {{ quote $node.memory }}
              {{- with $node.kvm.resource }}
              {{ quote . }}: 1
              {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            privileged: {{ not $node.kvm.resource }}
            allowPrivilegeEscalation: {{ not $node.kvm.resource }}
            # The runtime's own profiles forbid the user namespace and the mounts of a monitor's jail.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: home, mountPath: /var/lib/keiki}
            - {name: keys, mountPath: /etc/keiki/keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.registrySecret }}
            - {name: registry, mountPath: /etc/keiki/registry, readOnly: true}
            {{- end }}
      volumes:
        - name: keys
          secret: {secretName: {{ quote .Values.keysSecret }}, defaultMode: 0440}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.registrySecret }}
        - name: registry
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
            items: [{key: .dockerconfigjson, path: config.json}]
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        {{- if kindIs "string" $node.storageClassName }}
        storageClassName: {{ quote $node.storageClassName }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $node.storage }}}

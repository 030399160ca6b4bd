{{- range list "node" "gateway" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "keiki.labels" (list $.Release.Name .) | nindent 6 }}
{{- end }}
{{- if .Values.node.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "keiki.nodes" . }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ include "keiki.nodes" . }}}
  minReplicas: {{ .Values.node.replicas }}
  maxReplicas: {{ .Values.node.autoscaling.maxReplicas }}
  metrics:
    {{- range list "memory" "cpu" }}
    - type: Resource
      resource:
        name: {{ . }}
        target: {type: Utilization, averageUtilization: {{ sub 100 $.Values.node.autoscaling.freePercent }}}
    {{- end }}
  behavior:
    # What a node has stored is out of reach without it, so none is removed unasked.
    scaleDown: {selectPolicy: Disabled}
{{- end }}

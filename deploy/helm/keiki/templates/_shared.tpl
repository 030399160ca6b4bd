{{- define "keiki.labels" -}}
app.kubernetes.io/name: keiki
app.kubernetes.io/instance: {{ index . 0 | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- /* A pod's name must fit in the ids of its sandboxes. */}}
{{- define "keiki.nodes" -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,27}$" .Release.Name) }}
{{- fail "the release's name must be a letter and up to 27 more letters, digits and dashes" }}
{{- end }}
{{- .Release.Name }}-node
{{- end }}

{{- define "keiki.image" -}}
{{ required "set image to what `make image` has built, in a registry of yours" .Values.image | quote }}
{{- end }}

{{- define "keiki.user" -}}
runAsNonRoot: true
runAsUser: 7483
runAsGroup: 7483
fsGroup: 7483
{{- end }}

{{- define "keiki.spread" -}}
- maxSkew: 1
  topologyKey: kubernetes.io/hostname
  whenUnsatisfiable: ScheduleAnyway
  labelSelector:
    matchLabels: {{- include "keiki.labels" . | nindent 6 }}
{{- end }}

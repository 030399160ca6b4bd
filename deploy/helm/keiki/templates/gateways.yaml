{{- $labels := include "keiki.labels" (list .Release.Name "gateway") }}
{{- $gateway := .Values.gateway }}
{{- $scheme := $gateway.tlsSecret | empty | ternary "HTTP" "HTTPS" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ $gateway.serviceType }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: {{ lower $scheme }}, port: {{ $gateway.port }}, targetPort: api}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-gateway
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ $gateway.terminationGracePeriodSeconds }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {kubernetes.io/arch: amd64}
      topologySpreadConstraints: {{- include "keiki.spread" (list .Release.Name "gateway") | nindent 8 }}
      securityContext: {{- include "keiki.user" . | nindent 8 }}
      containers:
        - name: keiki
          image: {{ include "keiki.image" . }}
          args:
            - gateway
            - --listen={{ .Values.ipv6 | ternary "[::]" "0.0.0.0" }}:7483
            - --kubernetes={{ include "keiki.nodes" . }}
            - --keys=/etc/keiki/keys
            - {{ printf "--operator=%s" .Values.operator | quote }}
            {{- if $gateway.tlsSecret }}
            - --tls-cert=/etc/keiki/tls/tls.crt
            - --tls-key=/etc/keiki/tls/tls.key
            {{- end }}
          ports:
            - {name: api, containerPort: 7483}
          livenessProbe:
            httpGet: {path: /health, port: api, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: api, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Clients are still sent here for a moment after the pod is told to go.
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson $gateway.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: keys, mountPath: /etc/keiki/keys, readOnly: true}
            {{- if $gateway.tlsSecret }}
            - {name: tls, mountPath: /etc/keiki/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: keys
          secret: {secretName: {{ quote .Values.keysSecret }}, defaultMode: 0440}
        {{- with $gateway.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}

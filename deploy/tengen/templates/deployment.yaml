{{- $gpus := int .Values.gpus }}
{{- $keysSecret := (.Values.apiKeysFile).existingSecret }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- range $kind := list "limits" "requests" }}
{{- if hasKey (get $resources $kind | default dict) "nvidia.com/gpu" }}
{{- fail (printf "set `gpus` in place of resources.%s.nvidia.com/gpu, so that the shard count follows" $kind) }}
{{- end }}
{{- end }}
{{- if ge (float64 .Values.drain.delay) (float64 .Values.drain.timeout) }}
{{- fail "drain.timeout includes drain.delay, so it must be the larger" }}
{{- end }}
{{- if $gpus }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tengen.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ mul 2 .Values.startupTimeout }}
  strategy:
    {{- toYaml .Values.strategy | nindent 4 }}
  selector:
    matchLabels:
      {{- include "tengen.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tengen.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        checksum/secret: {{ include (print $.Template.BasePath "/secret.yaml") . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drain.timeout 10 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "serviceAccountName" "priorityClassName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      initContainers:
        - name: download
          {{- include "tengen.container" . | nindent 10 }}
          args: [download, --json-output]
          env:
            {{- include "tengen.env" . | nindent 12 }}
            {{- include "tengen.secretEnv" (list . "HF_TOKEN" .Values.hfToken) | nindent 12 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /data}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      containers:
        - name: tengen
          {{- include "tengen.container" . | nindent 10 }}
          args:
            - "--hostname={{ .Values.hostname }}"
            - --port={{ .Values.port }}
            - --device={{ gt $gpus 0 | ternary "cuda" "cpu" }}
            - --num-shard={{ $gpus | default .Values.cpuShards }}
            - --startup-timeout={{ .Values.startupTimeout }}
            - --drain-delay={{ .Values.drain.delay }}
            - --graceful-termination-timeout={{ .Values.drain.timeout }}
            - --json-output
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: TMPDIR, value: /tmp}
            {{- include "tengen.env" . | nindent 12 }}
            {{- include "tengen.secretEnv" (list . "API_KEY" .Values.apiKey) | nindent 12 }}
            {{- if $keysSecret }}
            - {name: API_KEYS_FILE, value: /etc/tengen/api-keys/keys}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.port }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: {{ .Values.startupTimeout }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /data, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if $keysSecret }}
            {{- /* A whole folder, since the kubelet never updates a subPath. */}}
            - {name: api-keys-file, mountPath: /etc/tengen/api-keys, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: cache
          {{- if or .Values.cache.existingClaim .Values.cache.size }}
          persistentVolumeClaim:
            claimName: {{ .Values.cache.existingClaim | default (include "tengen.name" .) }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: scratch
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.shmSize }}}
        {{- if $keysSecret }}
        - name: api-keys-file
          secret:
            secretName: {{ quote $keysSecret }}
            items:
              - {key: {{ .Values.apiKeysFile.key | default "api-keys" | quote }}, path: keys}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: ctrserve
spec: # with no `replicas`, so that applying this does not overrule the autoscaler
  selector:
    matchLabels: { app.kubernetes.io/name: ctrserve }
  strategy:
    rollingUpdate: { maxSurge: 25%, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: ctrserve }
      annotations: # with an API key, use monitoring/ instead
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The Service would otherwise set CTRSERVE_PORT=tcp://..., which the server reads as its option.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 50 # the drain, CTRSERVE_SHUTDOWN_SECONDS (30), and a margin
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: ctrserve }
      containers:
        - name: ctrserve
          image: ctrserve
          env:
            # One worker for each CPU requested. A CPU limit would throttle them and lengthen the tail.
            - name: CTRSERVE_WORKERS
              valueFrom:
                resourceFieldRef: { resource: requests.cpu }
            # It keeps serving while the pod's removal reaches every node and load balancer.
            - { name: CTRSERVE_DRAIN_SECONDS, value: "10" }
            - name: CTRSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: ctrserve, key: api-key, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "2", memory: 2Gi, ephemeral-storage: 4Gi }
            limits: { memory: 2Gi }
          startupProbe: # the port opens once the models are loaded and warm
            httpGet: { path: /healthz, port: http }
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe: # slower than the server's own replacing of a stuck worker
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: store, mountPath: /models, readOnly: true }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - name: store
          persistentVolumeClaim: { claimName: ctrserve-store, readOnly: true }
        - name: scratch # on disk: it holds a copy of each loaded bundle
          emptyDir: {}

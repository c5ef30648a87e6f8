apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: ctrserve
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: ctrserve }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 } # queues grow steeply above this
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - { type: Pods, value: 1, periodSeconds: 60 }

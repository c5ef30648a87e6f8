apiVersion: v1
kind: Service
metadata:
  name: ctrserve
spec:
  selector: { app.kubernetes.io/name: ctrserve }
  ports:
    - { name: http, port: 8000, targetPort: http, appProtocol: http }

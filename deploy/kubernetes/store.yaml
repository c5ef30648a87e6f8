# Whatever runs `ctrserve export` writes here, and every replica reads. It needs a storage class that
# many nodes can mount and whose renames are atomic, such as NFS or CephFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ctrserve-store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 20Gi }

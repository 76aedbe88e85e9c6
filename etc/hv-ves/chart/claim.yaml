# The volume for pbtwist's journal, in ONAP's namespace. docs/from-hv-ves.md has the commands.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pbtwist-journal
spec:
  # Name a class of block or local storage that your cluster has. ONAP's default storage is NFS, which pbtwist refuses.
  storageClassName: local-path
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      # This leaves room beside a journal of the default size, which is 10GB.
      storage: 12Gi

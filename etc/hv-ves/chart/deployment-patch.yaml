# A strategic merge patch for the Deployment that ONAP's chart dcae-hv-ves-collector makes. The chart's own values can't
# mount a persistent volume. docs/from-hv-ves.md has the commands.
spec:
  # A journal has one collector at a time. In a rolling update the new pod would wait for the old one's lock, and the
  # old pod for the new one to be ready.
  replicas: 1
  strategy:
    type: Recreate
    rollingUpdate: null
  template:
    spec:
      securityContext:
        # This lets the image's user write to a new volume.
        fsGroup: 1410
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: dcae-hv-ves-collector
          volumeMounts:
            - name: journal
              mountPath: /var/lib/pbtwist
      volumes:
        - name: journal
          persistentVolumeClaim:
            claimName: pbtwist-journal

# A new volume usually belongs to root. Apply this once, by itself, to give the cache to the user that Headrace runs as.
apiVersion: batch/v1
kind: Job
metadata: {name: headrace-cache-owner}
spec:
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: chown
          image: headrace:0.1.0
          command: [chown, "10001:10001", /cache]
          securityContext: {runAsUser: 0, capabilities: {drop: [ALL], add: [CHOWN]}}
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, persistentVolumeClaim: {claimName: headrace-cache}}]

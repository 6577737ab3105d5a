# Every pod must see the same cache, on a file system that has flock: NFSv4, CephFS, or Lustre mounted with it.
# User 10001 must be able to write to it: see cache-owner.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: headrace-cache}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Ti}}
---
# With data on S3, remove this and give --data-root a URL.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: headrace-data}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Ti}}

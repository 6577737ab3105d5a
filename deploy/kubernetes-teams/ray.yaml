# Each pod's /cache is its own, with some room beyond --local-cache-size, as Kubernetes evicts a pod that passes it.
- op: replace
  path: /spec/headGroupSpec/template/spec/volumes
  value: &volumes
    - {name: cache, emptyDir: {sizeLimit: 24G}}
    - {name: tls, secret: {secretName: headrace-tls}}
- op: replace
  path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts
  value: &mounts
    - {name: cache, mountPath: /cache}
    - {name: tls, mountPath: /tls, readOnly: true}
- {op: replace, path: /spec/workerGroupSpecs/0/template/spec/volumes, value: *volumes}
- {op: replace, path: /spec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts, value: *mounts}

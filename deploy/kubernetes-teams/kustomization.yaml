# Changes ../kubernetes into a service for several teams with no shared disk: users, data and cache in S3, and
# feeders that scale. Put your own bucket in place of `my-bucket`. docs/deployment.md names the secrets that it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes]
patches:
  - path: service.yaml
  - target: {kind: PersistentVolumeClaim}
    patch: |
      {$patch: delete, apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: any}}
  - target: {kind: RayCluster}
    path: ray.yaml

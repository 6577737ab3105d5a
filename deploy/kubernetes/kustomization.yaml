# It needs the KubeRay operator, and two secrets: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [volumes.yaml, ray.yaml, service.yaml]

# Replace the image `headrace:0.1.0`, here and in service.yaml, with your build of deploy/Dockerfile.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: headrace-ray}
spec:
  # Without this, minReplicas and maxReplicas do nothing. The autoscaler is a container of its own, and needs the token.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
    env: &env
      - {name: RAY_AUTH_MODE, value: token}
      - name: RAY_AUTH_TOKEN
        valueFrom: {secretKeyRef: {name: headrace, key: RAY_AUTH_TOKEN}}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", include-dashboard: "false", object-store-memory: "268435456"}
    template:
      metadata: &labels
        labels: {app.kubernetes.io/part-of: headrace}
      spec:
        # No fsGroup: the kubelet would change the group and the mode of every file in the data's volume too.
        securityContext: &user {runAsNonRoot: true, runAsUser: 10001}
        enableServiceLinks: false
        containers:
          - name: ray
            image: headrace:0.1.0
            env: *env
            envFrom: &storage [{secretRef: {name: headrace-storage, optional: true}}]
            resources: {requests: {cpu: "2", memory: 4Gi}, limits: {cpu: "2", memory: 4Gi}}
            # KubeRay's own probes ask Ray's dashboard, which is off.
            readinessProbe: &probe
              exec: {command: [ray, health-check, --address, "127.0.0.1:6379"]}
              initialDelaySeconds: 15
              periodSeconds: 15
              timeoutSeconds: 15
              failureThreshold: 8
            livenessProbe: *probe
            volumeMounts: &mounts
              - {name: cache, mountPath: /cache}
              - {name: data, mountPath: /data, readOnly: true}
              - {name: tls, mountPath: /tls, readOnly: true}
        volumes: &volumes
          - {name: cache, persistentVolumeClaim: {claimName: headrace-cache}}
          - {name: data, persistentVolumeClaim: {claimName: headrace-data, readOnly: true}}
          - {name: tls, secret: {secretName: headrace-tls}}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 1
      maxReplicas: 64
      rayStartParams: {object-store-memory: "268435456"}
      template:
        metadata: *labels
        spec:
          securityContext: *user
          enableServiceLinks: false
          containers:
            - name: ray
              image: headrace:0.1.0
              env: *env
              envFrom: *storage
              resources: {requests: {cpu: "8", memory: 16Gi}, limits: {cpu: "8", memory: 16Gi}}
              readinessProbe: &worker-probe
                <<: *probe
                exec: {command: [ray, health-check, --address, "headrace-ray-head-svc:6379"]}
              livenessProbe: *worker-probe
              volumeMounts: *mounts
          volumes: *volumes

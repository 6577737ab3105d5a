apiVersion: apps/v1
kind: Deployment
metadata: {name: headrace}
spec:
  template:
    spec:
      containers:
        - name: headrace
          command:
            - /app/deploy/node.sh
            - serve
            - headrace-ray-head-svc:6379
            - --host=0.0.0.0
            - --cache=s3://my-bucket/headrace
            - --local-cache=/cache
            - --local-cache-size=20GB
            - --feeders=2:16
            - --feeder-ports=7080-7099
            - --users=/users/users.yaml
            - --status-token-file=/secrets/HEADRACE_STATUS_TOKEN
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --log-format=json
          volumeMounts:
            - {mountPath: /data, $patch: delete}
            # With no subPath, as Kubernetes would then not bring changes to the secret.
            - {name: users, mountPath: /users, readOnly: true}
      volumes:
        - {name: cache, persistentVolumeClaim: null, emptyDir: {sizeLimit: 24G}}
        - {name: data, $patch: delete}
        - {name: users, secret: {secretName: headrace-users}}

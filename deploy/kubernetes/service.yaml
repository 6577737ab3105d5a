# One replica: a trainer's calls must all reach the same coordinator. Trainers wait out a restart.
apiVersion: apps/v1
kind: Deployment
metadata: {name: headrace}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: headrace}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: headrace, app.kubernetes.io/part-of: headrace}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      # Kubernetes would set HEADRACE_PORT to the Service's URL, and that is the variable of --port.
      enableServiceLinks: false
      containers:
        - name: headrace
          image: headrace:0.1.0
          command:
            - /app/deploy/node.sh
            - serve
            - headrace-ray-head-svc:6379
            - --host=0.0.0.0
            - --data-root=/data
            - --feeder-ports=7080-7099
            - --token-file=/secrets/HEADRACE_TOKEN
            - --status-token-file=/secrets/HEADRACE_STATUS_TOKEN
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --log-format=json
          env:
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: headrace, key: RAY_AUTH_TOKEN}}
          # The AWS_ variables and HF_TOKEN, if any. Ray's pods take the same, as any of them may read any file.
          envFrom: [{secretRef: {name: headrace-storage, optional: true}}]
          ports: [{name: grpc, containerPort: 7070}, {name: https, containerPort: 7071}]
          resources: {requests: {cpu: "2", memory: 8Gi}, limits: {memory: 8Gi}}
          startupProbe: {httpGet: {path: /readyz, port: https, scheme: HTTPS}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /readyz, port: https, scheme: HTTPS}, timeoutSeconds: 10}
          livenessProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, timeoutSeconds: 10, failureThreshold: 6}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: headrace-cache}}
        - {name: data, persistentVolumeClaim: {claimName: headrace-data, readOnly: true}}
        - {name: secrets, secret: {secretName: headrace}}
        - {name: tls, secret: {secretName: headrace-tls}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
---
apiVersion: v1
kind: Service
metadata: {name: headrace}
spec:
  selector: {app.kubernetes.io/name: headrace}
  ports: [{name: grpc, port: 7070, targetPort: grpc}, {name: https, port: 7071, targetPort: https}]
---
# Ray's ports are for these pods alone. Others reach only the ports that check the token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: headrace}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/part-of: headrace}}
  ingress:
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/part-of: headrace}}}]
    - ports: [{port: 7070}, {port: 7071}, {port: 7080, endPort: 7099}]

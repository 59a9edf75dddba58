# One broker with a volume. Build the Dockerfile, push it, and put its name in `image` below. Then:
#   kubectl create secret generic hanmq --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kubernetes.yaml
# Clients use ws://hanmq:9993/ or amqp://hanmq:9993/. Once a changed ConfigMap has reached the pod:
#   kubectl exec hanmq-0 -- hanmq reload
# To back it up: kubectl exec hanmq-0 -- hanmq backup /data/monday --storage /data/hanmq
apiVersion: v1
kind: ConfigMap
metadata:
  name: hanmq
data:
  config.toml: |
    [queues.emails]
    bindings = ["email.#"]
---
apiVersion: v1
kind: Service
metadata:
  name: hanmq
spec:
  selector: { app: hanmq }
  ports:
    - { name: hanmq, port: 9993 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hanmq
spec:
  serviceName: hanmq
  # A second would be a separate broker, unless both were a cluster on PostgreSQL.
  replicas: 1
  selector:
    matchLabels: { app: hanmq }
  template:
    metadata:
      labels: { app: hanmq }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 9993, fsGroup: 9993, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: hanmq
          image: hanmq:0.2.0
          args: [serve, --config, /etc/hanmq/config.toml, --storage, /data/hanmq]
          env:
            - name: HANMQ_TOKEN
              valueFrom:
                secretKeyRef: { name: hanmq, key: token }
          ports:
            - containerPort: 9993
          # Not /healthz, which fails on a full disk: that is when consumers must be let in.
          readinessProbe:
            tcpSocket: { port: 9993 }
            periodSeconds: 2
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: config, mountPath: /etc/hanmq, readOnly: true }
      volumes:
        - name: config
          configMap: { name: hanmq }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }

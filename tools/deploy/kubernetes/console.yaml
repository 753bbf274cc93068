apiVersion: v1
kind: ConfigMap
metadata:
  name: console
data:
  console.toml: |
    listen = "0.0.0.0:7875"
    metrics_listen = "0.0.0.0:7885"
    hosts = ["console.perigee.svc"]
    tls_cert = "/etc/perigee/secrets/server.pem"
    tls_key = "/etc/perigee/secrets/server.key"
    auth_file = "/etc/perigee/secrets/users.toml"
    log_format = "json"
---
apiVersion: v1
kind: Service
metadata:
  name: console
spec:
  selector: {app: console}
  ports:
    - {name: https, port: 7875}
    - {name: metrics, port: 7885}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: console
spec:
  # A login holds only for the console that took it.
  replicas: 1
  selector:
    matchLabels: {app: console}
  template:
    metadata:
      labels: {app: console}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: console
          image: perigee
          imagePullPolicy: IfNotPresent
          command: [perigee-console]
          args:
            - --config=/etc/perigee/config/console.toml
          # These serve `kubectl exec deploy/console -- perigee ...` too.
          env:
            - name: PERIGEE_NAMESERVER
              value: nameserver-0.nameserver.perigee.svc:7870,nameserver-1.nameserver.perigee.svc:7870
            - {name: PERIGEE_TLS_CA, value: /etc/perigee/secrets/ca.pem}
            - {name: PERIGEE_USER, value: console}
            - {name: PERIGEE_SECRET_FILE, value: /etc/perigee/secrets/console.secret}
          ports:
            - {name: https, containerPort: 7875}
            - {name: metrics, containerPort: 7885}
          livenessProbe:
            httpGet: {scheme: HTTPS, port: metrics, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: metrics, path: /readyz}
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/perigee/config, readOnly: true}
            - {name: secrets, mountPath: /etc/perigee/secrets, readOnly: true}
      volumes:
        - name: config
          configMap: {name: console}
        - name: secrets
          secret: {secretName: perigee, defaultMode: 288} # 0440

apiVersion: v1
kind: ConfigMap
metadata:
  name: nameserver
data:
  nameserver.toml: |
    listen = "0.0.0.0:7870"
    metrics_listen = "0.0.0.0:7880"
    tls_cert = "/etc/perigee/secrets/server.pem"
    tls_key = "/etc/perigee/secrets/server.key"
    tls_ca = "/etc/perigee/secrets/ca.pem"
    auth_file = "/etc/perigee/secrets/users.toml"
    log_format = "json"
---
apiVersion: v1
kind: Service
metadata:
  name: nameserver
spec:
  clusterIP: None
  # Servers must find each other before they can be ready.
  publishNotReadyAddresses: true
  selector: {app: nameserver}
  ports:
    - {name: rpc, port: 7870}
    - {name: metrics, port: 7880}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nameserver
spec:
  serviceName: nameserver
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: nameserver}
  template:
    metadata:
      labels: {app: nameserver}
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
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app: nameserver}
      containers:
        - name: nameserver
          image: perigee
          imagePullPolicy: IfNotPresent
          command: [perigee-nameserver]
          args:
            - --config=/etc/perigee/config/nameserver.toml
          ports:
            - {name: rpc, containerPort: 7870}
            - {name: metrics, containerPort: 7880}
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
          configMap: {name: nameserver}
        - name: secrets
          secret: {secretName: perigee, defaultMode: 288} # 0440
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nameserver
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: nameserver}

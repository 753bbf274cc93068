apiVersion: v1
kind: Namespace
metadata:
  name: perigee
  labels:
    pod-security.kubernetes.io/enforce: restricted

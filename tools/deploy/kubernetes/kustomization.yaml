#   ../make-secrets.sh secrets hosts.txt
#   kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The addresses in these files, and the names in hosts.txt, have the namespace in them.
namespace: perigee
resources: [namespace.yaml, nameserver.yaml, broker.yaml, console.yaml]
images:
  # Name the image as your cluster can pull it.
  - {name: perigee, newName: perigee, newTag: latest}
secretGenerator:
  - name: perigee
    # Under the same name, a changed secret reaches the servers without a restart.
    options: {disableNameSuffixHash: true}
    files:
      - secrets/server/ca.pem
      - secrets/server/server.pem
      - secrets/server/server.key
      - secrets/server/users.toml
      - secrets/server/console.secret

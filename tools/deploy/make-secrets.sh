#!/usr/bin/env bash
# `make-secrets.sh DIR HOSTS_FILE` makes what a secure cluster needs, with openssl:
#
#   DIR/server/         for every server: ca.pem, server.pem, server.key, users.toml, console.secret
#   DIR/ca.pem          for every client
#   DIR/admin.secret    of the user admin, who may do everything
#   DIR/monitor.secret  of the user monitor, who may look at all but messages
#   DIR/ca.key          signs certificates; keep it off the servers
#
# The certificate lasts a year, and names localhost, 127.0.0.1 and each line of HOSTS_FILE. Running this again
# renews it, and keeps the authority, the users, and whatever else DIR/server/ca.pem trusts.
set -euo pipefail
fail() {
  echo "make-secrets.sh: $*" >&2
  exit 1
}
[ $# -eq 2 ] || fail "usage: make-secrets.sh DIR HOSTS_FILE"
[ -r "$2" ] || fail "cannot read $2, which should have a host name or an IP address on each line"
command -v openssl >/dev/null || fail "there is no openssl on PATH"

names=DNS:localhost,IP:127.0.0.1
while read -r host || [ -n "$host" ]; do
  host=${host%$'\r'}
  if [[ -z $host || $host == \#* ]]; then
    continue
  elif [[ $host =~ ^[0-9]+(\.[0-9]+){3}$ || $host =~ ^[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]*$ ]]; then
    names+=,IP:$host
  elif [[ $host =~ ^(\*\.)?[A-Za-z0-9][A-Za-z0-9.-]*$ ]]; then
    names+=,DNS:$host
  else
    fail "$2 has $(printf %q "$host"), which is neither a host name nor an IP address; leave out any port"
  fi
done <"$2"

# DIR is private. What is in DIR/server is not, so that a container's user can read it where it is mounted.
umask 077
mkdir -p -- "$1"
cd -- "$1"
[ -e ca.key ] || [ -z "$(ls -A)" ] || fail "$1 has files but no ca.key; bring that back, or name a new directory"
chmod 700 .
mkdir -p server
work=$(mktemp -d ./work.XXXXXX)
trap 'rm -rf "$work"' EXIT
quietly() { "$@" 2>"$work/log" || fail "$(cat "$work/log")"; }
new_key() { quietly openssl ecparam -name prime256v1 -genkey -noout -out "$1"; }
cat >"$work/openssl.cnf" <<END
[req]
distinguished_name = subject
[subject]
[authority]
basicConstraints = critical,CA:true,pathlen:0
keyUsage = critical,keyCertSign
subjectKeyIdentifier = hash
[server]
basicConstraints = critical,CA:false
keyUsage = critical,digitalSignature
extendedKeyUsage = serverAuth,clientAuth
authorityKeyIdentifier = keyid
subjectAltName = $names
END

if [ ! -e ca.key ]; then
  new_key ca.key
  quietly openssl req -x509 -new -sha256 -key ca.key -subj "/CN=Perigee authority $(openssl rand -hex 4)" -days 3650 \
    -config "$work/openssl.cnf" -extensions authority -out ca.pem
fi
new_key "$work/server.key"
quietly openssl req -new -sha256 -key "$work/server.key" -subj "/CN=Perigee server" -config "$work/openssl.cnf" -out "$work/request"
quietly openssl x509 -req -sha256 -in "$work/request" -CA ca.pem -CAkey ca.key -set_serial "0x$(openssl rand -hex 16)" -days 365 \
  -extfile "$work/openssl.cnf" -extensions server -out "$work/server.pem"
# The servers may have been given other authorities to trust, for a migration or a rotation.
if [ -e server/ca.pem ]; then cp server/ca.pem "$work"; else cp ca.pem "$work"; fi
if ! openssl verify -CAfile "$work/ca.pem" "$work/server.pem" >/dev/null 2>&1; then
  { echo && openssl x509 -in ca.pem; } >>"$work/ca.pem"
fi
chmod 644 "$work/ca.pem" "$work"/server.*
mv "$work/ca.pem" "$work"/server.* server

# user NAME RIGHT SECRET_FILE
user() {
  openssl rand -hex 24 >"$3"
  printf '[[user]]\nname = "%s"\nsecrets = ["%s"]\ncluster = ["%s"]\n\n' "$1" "$(cat "$3")" "$2"
}
if [ ! -e server/users.toml ]; then
  {
    user server server "$work/secret"
    user console admin server/console.secret
    user admin admin admin.secret
    user monitor monitor monitor.secret
  } >server/users.toml
  chmod 644 server/users.toml server/console.secret
fi
chmod 755 server
echo "$1/server is for the servers. The secret of the user admin is in $1/admin.secret."

#!/bin/sh
# Fills the current directory as a home that has the stock templates of the home $1, and makes a
# certificate for the service and the mocks.
set -eu
mkdir -p templates "$1/warm"
ln -s "$1/cache" "$1/warm" .
for name in python base code-interpreter-v1; do
    cp "$1/templates/$name.json" templates
done

certify() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "$@"
}
certify -subj /CN=tests -keyout ca-key.pem -out ca.pem -addext keyUsage=keyCertSign
certify -subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca-key.pem \
    -addext basicConstraints=CA:FALSE -addext 'subjectAltName=DNS:*.keiki.test,DNS:a.test'

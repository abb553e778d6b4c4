#!/bin/sh
# Prints the alert rules as a PrometheusRule for the Prometheus Operator. The argument is the name of your Helm release.
set -eu
cat <<END
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: streamer
  labels:
    release: "${1:-kube-prometheus-stack}"
spec:
END
sed 's/^./  &/' "$(dirname "$0")/../prometheus/rules.yml"

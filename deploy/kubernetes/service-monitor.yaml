# For the Prometheus Operator. The job label is the Service's name.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: streamer
  labels:
    release: kube-prometheus-stack # That chart selects only objects whose label is its Helm release name.
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: streamer}
  endpoints:
    - {port: http, interval: 15s}

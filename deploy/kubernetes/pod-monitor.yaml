apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: streamfit
spec:
  selector:
    matchLabels: {app: streamfit, spark-role: driver}
  jobLabel: streamfit-job
  podTargetLabels: [app]
  podMetricsEndpoints:
    - {port: streamfit, interval: 15s}

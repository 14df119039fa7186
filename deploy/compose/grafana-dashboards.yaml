apiVersion: 1
providers:
  - name: streamfit
    type: file
    options: {path: /var/lib/dashboards}

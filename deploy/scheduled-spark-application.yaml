# The nightly job and the hourly refresh for the Kubeflow Spark Operator.
# docs/deployment.md creates the ConfigMap and the Secret.
apiVersion: sparkoperator.k8s.io/v1beta2
kind: ScheduledSparkApplication
metadata:
  name: sparkugc-nightly
spec:
  schedule: "0 4 * * *"
  # Keep equal to `timezone` in site.toml: the run date is today in that zone.
  timeZone: UTC
  concurrencyPolicy: Forbid
  successfulRunHistoryLimit: 3
  failedRunHistoryLimit: 3
  template:
    type: Python
    mode: cluster
    sparkVersion: 4.3.0
    image: registry.example.com/sparkugc:latest
    imagePullPolicy: Always
    mainApplicationFile: local:///opt/sparkugc/jobs/nightly.py
    arguments: [/etc/sparkugc/site.toml]
    # The operator would retry wrong input and refused runs as well.
    restartPolicy:
      type: Never
    driver:
      serviceAccount: spark-operator-spark
      cores: 2
      memory: 4g
      # The driver's Python process.
      memoryOverhead: 2g
      configMaps:
        - name: sparkugc-config
          path: /etc/sparkugc
      envFrom: &credentials
        - secretRef:
            name: sparkugc-credentials
      securityContext: &unprivileged
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault
    executor:
      instances: 2
      cores: 4
      memory: 8g
      # 4 GB for the Python worker of each of the 4 task slots.
      memoryOverhead: 16g
      envFrom: *credentials
      securityContext: *unprivileged
---
apiVersion: sparkoperator.k8s.io/v1beta2
kind: ScheduledSparkApplication
metadata:
  name: sparkugc-refresh
spec:
  # One that meets the night ends with status 1, and the next takes its place.
  schedule: "30 * * * *"
  timeZone: UTC
  concurrencyPolicy: Forbid
  successfulRunHistoryLimit: 3
  failedRunHistoryLimit: 3
  template:
    type: Python
    mode: cluster
    sparkVersion: 4.3.0
    image: registry.example.com/sparkugc:latest
    imagePullPolicy: Always
    mainApplicationFile: local:///opt/sparkugc/jobs/refresh.py
    arguments: [/etc/sparkugc/site.toml]
    # The operator would retry wrong input and refused runs as well.
    restartPolicy:
      type: Never
    driver:
      serviceAccount: spark-operator-spark
      cores: 2
      memory: 4g
      # The driver's Python process.
      memoryOverhead: 2g
      configMaps:
        - name: sparkugc-config
          path: /etc/sparkugc
      envFrom: &credentials
        - secretRef:
            name: sparkugc-credentials
      securityContext: &unprivileged
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault
    executor:
      instances: 2
      cores: 4
      memory: 8g
      # 4 GB for the Python worker of each of the 4 task slots.
      memoryOverhead: 16g
      envFrom: *credentials
      securityContext: *unprivileged

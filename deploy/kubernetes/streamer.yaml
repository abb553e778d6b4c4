# Two replicas with separate consumer groups and volumes. Each reads all partitions, so both export the same values.
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamer
data:
  STREAMER_BROKERS: kafka:9092
  STREAMER_INTERACTIONS_TOPIC: interactions
  STREAMER_RECOMMENDATIONS_TOPIC: recommendations
---
apiVersion: v1
kind: Service
metadata:
  name: streamer
  labels: {app.kubernetes.io/name: streamer}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # A worker that is not ready must still be scraped.
  selector: {app.kubernetes.io/name: streamer}
  ports:
    - {name: http, port: 6066, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: streamer
spec:
  serviceName: streamer
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: streamer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: streamer}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # Service links would add variables with the settings' prefix, STREAMER_.
      terminationGracePeriodSeconds: 120 # The final snapshot needs this time.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Otherwise each start would make the snapshots group-readable.
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: streamer}
      containers:
        - name: streamer
          image: streamer:0.3.0 # Build deploy/Dockerfile, and push it to your registry.
          envFrom:
            - configMapRef: {name: streamer}
            - secretRef: {name: streamer, optional: true} # STREAMER_ACCEPT_TOKEN, STREAMER_SASL_PASSWORD
          env:
            - name: STREAMER_GROUP
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: http, containerPort: 6066}
          resources:
            requests: {cpu: 500m, memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/streamer}
          startupProbe: # It allows 15 minutes. /healthz already passes while the worker compiles and restores.
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe: # It allows 15 minutes, because a restart does not fix a Kafka outage.
            httpGet: {path: /healthz, port: http}
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: streamer}

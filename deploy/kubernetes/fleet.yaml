# A fleet of four workers that share out the users. Apply either this file or streamer.yaml.
# The state is in the bucket, so the workers need no volumes. See docs/scaling.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamer
data:
  STREAMER_BROKERS: kafka:9092
  STREAMER_INTERACTIONS_TOPIC: interactions
  STREAMER_RECOMMENDATIONS_TOPIC: recommendations
  STREAMER_GROUP: streamer
  STREAMER_FLEET_TOPIC: streamer-fleet
  STREAMER_FLEET_DIR: s3://my-bucket/streamer
  STREAMER_PAIR_SAMPLE: "0.1" # Every worker holds the pairs.
---
apiVersion: v1
kind: Service
metadata:
  name: streamer
  labels: {app.kubernetes.io/name: streamer}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # A worker that is catching up must still be scraped.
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
  replicas: 4
  podManagementPolicy: Parallel
  # A rolling update would move the shards twice for each pod. To update, delete all pods at once.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/name: streamer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: streamer}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would be variables that begin with STREAMER_.
      terminationGracePeriodSeconds: 120 # The last checkpoint needs this time.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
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
            # It holds AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and STREAMER_ACCEPT_TOKEN.
            - secretRef: {name: streamer, optional: true}
          ports:
            - {name: http, containerPort: 6066}
          resources: # Leave room for the shards of a worker that is down.
            requests: {cpu: "1", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/streamer}
          startupProbe: # Restoring a large state takes minutes.
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe: # It is patient, because a restart does not cure an outage of Kafka or of the bucket.
            httpGet: {path: /healthz, port: http}
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
      volumes:
        - {name: state, emptyDir: {}} # It has copies of the worker's own files.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: streamer}

# Gives each replica a name of its own: foredraft-0.foredraft, and so on.
apiVersion: v1
kind: Service
metadata:
  name: foredraft
spec:
  clusterIP: None
  # The router checks health itself, and a name that does not resolve is cached as missing.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: foredraft
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: foredraft
spec:
  serviceName: foredraft
  # router.yaml lists each of them.
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: foredraft
  template:
    metadata:
      labels:
        app.kubernetes.io/name: foredraft
    spec:
      # Services' names would become FOREDRAFT_* variables, which are the server's settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than the server's 30 s drain.
      terminationGracePeriodSeconds: 100
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: foredraft
      containers:
        - name: foredraft
          image: foredraft
          env:
            - name: FOREDRAFT_API_KEY
              valueFrom:
                secretKeyRef:
                  name: foredraft
                  key: api-key
            - name: FOREDRAFT_MODELS
              value: smollm2-1.7b
            - name: FOREDRAFT_ALLOWED_HOSTS
              value: "*.foredraft"
            - name: FOREDRAFT_MAX_LOADED_MODELS
              value: "1"
            - name: FOREDRAFT_LOG_FORMAT
              value: json
          ports:
            - name: http
              containerPort: 8000
          # /live answers during the download, which /health does not.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {cpu: "4", memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: foredraft
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: foredraft
